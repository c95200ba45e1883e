// A scope's snapshots, what each changed, and rolling back to one.

import { call, head, repeat, scopePath } from "./api.js";
import { bytes, confirmed, fill, h, live, note, problem, time } from "./dom.js";

/** @typedef {{snapshot: number, created_at: string, origin: string, label: string?, names: string[], changed_files: number, bytes_written: number}} Snapshot */

const MOST_CHANGES = 500;
const MOST_LINES = 5000;

/** @param {string} line */
function lineKind(line) {
  if (/^(diff --git|--- |\+\+\+ |index |new file|deleted file|old mode|new mode)/.test(line)) return "file";
  return { "+": "added", "-": "removed", "@": "hunk" }[line[0]] ?? "";
}

/**
 * @param {string} scope
 * @param {number} snapshot
 * @param {AbortSignal} signal
 */
async function changesOf(scope, snapshot, signal) {
  const options = { query: { to: snapshot }, signal };
  /** @type {[{change: string, path: string}[], {text: string, isCut: boolean}]} */
  const [changes, patch] = await Promise.all([
    call(`${scopePath(scope)}/diff`, options),
    head(`${scopePath(scope)}/patch`, options),
  ]);
  if (!changes.length) return [note("It changed no file.")];
  const listed = changes.slice(0, MOST_CHANGES).map(({ change, path }) => {
    return h("li", "", h("span", `change ${change}`, change), h("code", "", path));
  });
  const lines = patch.text.trimEnd().split("\n");
  const shown = lines.slice(0, MOST_LINES).map((line) => h("div", lineKind(line), line || " "));
  return [
    h("ul", "changes", listed),
    changes.length > MOST_CHANGES && note(`And ${(changes.length - MOST_CHANGES).toLocaleString()} more.`),
    patch.text !== "" && h("pre", "patch", shown),
    (patch.isCut || lines.length > MOST_LINES) && note("The rest is left out. holdover diff --patch has all of it."),
  ];
}

/**
 * @param {string} scope
 * @param {AbortSignal} signal
 */
export function history(scope, signal) {
  const [list, detail] = [h("div", "card list"), h("div", "card")];
  /** @type {Snapshot[]} */
  let snapshots = [];
  let chosen = 0;

  const showList = live(list, (/** @type {[Snapshot[], number]} */ [all, selected]) => {
    const entry = (/** @type {Snapshot} */ it) =>
      h(
        "button",
        { className: it.snapshot === selected ? "entry selected" : "entry", onclick: () => choose(it) },
        h("bdi", "name", `#${it.snapshot} ${it.label ?? it.origin}`),
        h("span", "facts", [time(it.created_at), `${it.changed_files} changed`, ...it.names].join(" · ")),
      );
    return all.length ? all.map(entry) : note("No snapshots yet.");
  });

  /**
   * @param {number} snapshot
   * @param {HTMLButtonElement} button
   * @param {HTMLElement} outcome
   */
  async function rollBack(snapshot, button, outcome) {
    const question = `Put every file back as it was in snapshot ${snapshot}? It waits for the present turn, and can be undone.`;
    if (!(await confirmed(question, "Roll back"))) return;
    button.disabled = true;
    fill(outcome, note("Waiting for the scope's turn…"));
    try {
      const made = await call(`${scopePath(scope)}/rollback`, { json: { snapshot } });
      snapshots = await call(`${scopePath(scope)}/snapshots`);
      await choose(made);
    } catch (error) {
      button.disabled = false;
      fill(outcome, problem(error));
    }
  }

  /** @param {Snapshot} it */
  async function choose(it) {
    chosen = it.snapshot;
    showList([snapshots, chosen]);
    const [outcome, content] = [h("div", ""), h("div", "", note("Comparing…"))];
    const back = h("button", { onclick: () => rollBack(it.snapshot, back, outcome) }, "Roll back to this");
    const href = `#${new URLSearchParams({ scope, tab: "files", snapshot: String(it.snapshot) })}`;
    const facts = h("span", "muted", `${it.origin} · ${bytes(it.bytes_written)} written`);
    const actions = h("div", "actions", h("a", { className: "button", href }, "Browse files"), back);
    fill(detail, h("header", "", h("h2", "", `Snapshot ${it.snapshot}`), facts, actions), outcome, content);
    fill(content, await changesOf(scope, it.snapshot, signal).catch(problem));
  }

  const refresh = async () => {
    snapshots = await call(`${scopePath(scope)}/snapshots`, { signal });
    if (!chosen && snapshots.length) choose(snapshots[0]);
    showList([snapshots, chosen]);
  };
  repeat(3000, signal, refresh, (error) => fill(detail, problem(error)));
  return h("div", "split", list, detail);
}
