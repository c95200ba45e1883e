// Calls the public API, with the token that this tab was given.

/**
 * @typedef {object} Scope
 * @property {string} scope
 * @property {string} state
 * @property {string?} label
 * @property {string?} template
 * @property {number?} snapshot
 * @property {string[]} holds
 * @property {number} waiting
 * @property {number} stored_bytes
 * @property {string?} used_at
 * @property {string?} save_error
 */

/** @typedef {{method?: string, json?: object, body?: string, query?: Record<string, string | number>, signal?: AbortSignal, accept?: string, keepalive?: boolean}} Options */

export class Problem extends Error {
  /** @param {{status: number, code?: string, detail: string}} problem */
  constructor({ status, code, detail }) {
    super(detail);
    this.status = status;
    this.code = code;
  }
}

const KEY = "holdover-token";

export const token = {
  get: () => sessionStorage.getItem(KEY),
  set: (/** @type {string} */ value) => sessionStorage.setItem(KEY, value),
  forget: () => sessionStorage.removeItem(KEY),
};

/** @param {string} name */
export const scopePath = (name) => `scopes/${encodeURIComponent(name)}`;

/**
 * @param {string} path Under `/v1/`.
 * @param {Options} options
 */
export async function request(path, { method, json, body, query = {}, signal, accept, keepalive } = {}) {
  const url = new URL(`../v1/${path}`, location.href);
  for (const [name, value] of Object.entries(query)) url.searchParams.set(name, String(value));
  const response = await fetch(url, {
    method: method ?? (json || body ? "POST" : "GET"),
    headers: { authorization: `Bearer ${token.get()}`, accept: accept ?? "*/*" },
    body: json ? JSON.stringify(json) : body,
    cache: "no-store",
    signal,
    keepalive,
  });
  if (response.ok) return response;
  if (response.status === 401) dispatchEvent(new Event("signedout"));
  const other = { status: response.status, detail: `The server answered ${response.status}.` };
  throw new Problem(await response.json().catch(() => other));
}

/**
 * @param {string} path
 * @param {Options} [options]
 */
export const call = async (path, options) => (await request(path, options)).json();

/** @param {Response} response */
async function* texts(response) {
  const reader = response.body?.pipeThrough(new TextDecoderStream()).getReader();
  try {
    for (let next = await reader?.read(); next?.value; next = await reader?.read()) yield next.value;
  } finally {
    // It fails only if the stream already has.
    reader?.cancel().catch(() => {});
  }
}

/**
 * The start of a download of any size.
 * @param {string} path
 * @param {Options} options
 */
export async function head(path, options) {
  const limit = 300_000;
  let text = "";
  for await (const piece of texts(await request(path, options))) {
    text += piece;
    if (text.length > limit) return { text: text.slice(0, limit), isCut: true };
  }
  return { text, isCut: false };
}

/**
 * Gives each server-sent event's name and data. `open` comes first.
 * @param {string} path
 * @param {Options} options
 */
export async function* events(path, options) {
  const response = await request(path, { ...options, accept: "text/event-stream" });
  yield { name: "open", data: {} };
  let pending = "";
  for await (const piece of texts(response)) {
    const whole = (pending + piece).split("\n\n");
    pending = whole.pop() ?? "";
    for (const event of whole) {
      const [, name, json] = /^event: (\w+)\ndata: (.*)$/s.exec(event) ?? [];
      if (name === "error") throw new Problem(JSON.parse(json));
      if (name) yield { name, data: JSON.parse(json) };
    }
  }
}

/**
 * Runs `work` now and then again and again, but not in a hidden tab, until `signal` ends it.
 * @param {number} pause In milliseconds.
 * @param {AbortSignal} signal
 * @param {() => Promise<void>} work
 * @param {(error: unknown) => void} fail
 */
export async function repeat(pause, signal, work, fail) {
  while (!signal.aborted) {
    if (!document.hidden) await work().catch((error) => signal.aborted || fail(error));
    await new Promise((resolve) => setTimeout(resolve, pause));
  }
}
