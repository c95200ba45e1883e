// A shell in the sandbox. It has the scope's lease for as long as it is open.
//
// A browser cannot give a WebSocket a token, so this follows the process's output and posts to its input.

import { call, events, request } from "./api.js";
import { fill, h, note, problem } from "./dom.js";
import { Screen } from "./screen.js";

// If the tab dies without a word, the scope is free again after this long.
const TTL_MILLIS = 20_000;
const SHELL = "command -v bash >/dev/null && exec bash; exec sh";

/** @type {Record<string, string>} */
const KEYS = {
  Enter: "\r",
  Backspace: "\x7f",
  Tab: "\t",
  Escape: "\x1b",
  Delete: "\x1b[3~",
  PageUp: "\x1b[5~",
  PageDown: "\x1b[6~",
};
/** @type {Record<string, string>} */
const CURSOR_KEYS = { ArrowUp: "A", ArrowDown: "B", ArrowRight: "C", ArrowLeft: "D", Home: "H", End: "F" };

/**
 * What a key sends, unless it is text or the browser's own.
 * @param {KeyboardEvent} event
 * @param {Screen} screen
 */
function sent({ key, ctrlKey, altKey, metaKey, shiftKey }, screen) {
  const isCopyOrPaste = key === "v" || (key === "c" && String(getSelection()));
  if (metaKey || (shiftKey && (ctrlKey || key === "Tab")) || (ctrlKey && isCopyOrPaste)) return undefined;
  if (ctrlKey && !altKey && /^[a-z[\]\\ ]$/.test(key)) return String.fromCharCode(key.charCodeAt(0) & 31);
  if (altKey && !ctrlKey && /^[a-z]$/.test(key)) return `\x1b${key}`;
  return key in CURSOR_KEYS ? `\x1b${screen.modes.has(1) ? "O" : "["}${CURSOR_KEYS[key]}` : KEYS[key];
}

/** @param {HTMLElement} element */
function sizeOf(element) {
  const sample = element.appendChild(h("div", "sample", "0".repeat(100)));
  const { width, height } = sample.getBoundingClientRect();
  sample.remove();
  const columns = Math.floor(((element.clientWidth - 36) / width) * 100);
  return { columns: Math.max(columns, 20), rows: Math.max(Math.floor((element.clientHeight - 24) / height), 5) };
}

/**
 * Sends keys in order. Those that are typed while some are on their way go together.
 * @param {string} process
 * @param {(error: unknown) => void} fail
 */
function keyboard(process, fail) {
  let [waiting, last] = ["", Promise.resolve()];
  const flush = async () => {
    const body = waiting;
    waiting = "";
    if (body) await request(`${process}/stdin`, { body });
  };
  return (/** @type {string} */ keys) => {
    waiting += keys;
    last = last.then(flush).catch(fail);
  };
}

/**
 * @param {string} scope
 * @param {AbortSignal} leaving
 */
export function terminal(scope, leaving) {
  const [display, status] = [h("div", "screen"), h("div", "status")];
  const input = h("textarea", { className: "keys", ariaLabel: "Terminal", autocapitalize: "off", spellcheck: false });
  const button = h("button", "primary");
  display.onclick = () => String(getSelection()) || input.focus();

  /**
   * @param {string} lease
   * @param {AbortSignal} signal
   */
  async function talk(lease, signal) {
    const [size, process] = [sizeOf(display), `${lease}/processes/terminal`];
    await call(`${lease}/processes`, { json: { name: "terminal", command: SHELL, terminal: size }, signal });
    const type = keyboard(process, (error) => signal.aborted || fill(status, problem(error)));
    const screen = new Screen(display, size, type);
    input.onkeydown = (event) => {
      const keys = event.isComposing ? undefined : sent(event, screen);
      if (keys === undefined) return;
      event.preventDefault();
      type(keys);
    };
    const takeText = (/** @type {Event} */ event) => {
      if (event instanceof InputEvent && event.isComposing) return;
      const text = input.value.replace(/\r?\n/g, "\r");
      const isPaste = event instanceof InputEvent && event.inputType === "insertFromPaste";
      type(isPaste && screen.modes.has(2004) ? `\x1b[200~${text.replaceAll("\x1b", "")}\x1b[201~` : text);
      input.value = "";
    };
    input.addEventListener("input", takeText, { signal });
    input.addEventListener("compositionend", takeText, { signal });
    fill(status, note("This terminal has the scope. Other turns wait until you close it."));
    input.focus();
    for await (const { name, data } of events(`${process}/output`, { signal })) {
      if (name === "output") screen.write(data.data);
    }
  }

  async function open() {
    const closing = new AbortController();
    const close = () => closing.abort();
    leaving.addEventListener("abort", close);
    Object.assign(button, { textContent: "Close", className: "", onclick: close });
    fill(status, note("Waiting for the scope's turn…"));
    try {
      const json = { scope, label: "terminal", ttl_ms: TTL_MILLIS };
      const lease = `leases/${(await call("leases", { json, signal: closing.signal })).id}`;
      const release = (wait = "false") => call(`${lease}/release`, { json: {}, query: { wait }, keepalive: true });
      addEventListener("pagehide", () => release(), { signal: closing.signal });
      const failure = await talk(lease, closing.signal).catch((error) => !closing.signal.aborted && problem(error));
      close();
      fill(status, note("Saving…"));
      const { snapshot } = await release("true");
      fill(status, failure || note(`Closed, and saved in snapshot ${snapshot}.`));
    } catch (error) {
      fill(status, error instanceof DOMException && error.name === "AbortError" ? note("Closed.") : problem(error));
    }
    offer();
  }

  function offer() {
    input.onkeydown = null;
    Object.assign(button, { textContent: "Open a shell", className: "primary", onclick: open });
  }

  offer();
  fill(status, note("A shell is a turn: it waits in the scope's queue, and is saved when it closes."));
  return h("div", "card terminal", h("header", "", status, h("div", "actions", button)), input, display);
}
