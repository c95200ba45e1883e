// The list of scopes. It has elements only for the rows in view, and asks again only about scopes that are at work.

import { call, events, Problem, repeat, scopePath } from "./api.js";
import { badge, bytes, fill, h, note } from "./dom.js";

/** @typedef {import("./api.js").Scope} Scope */

const ROW_HEIGHT = 56;
const PAGE = 10_000;
const MOST_ASKED_SINGLY = 16;
// Events are those of one replica, and none comes while a sandbox starts.
const RELOAD_MILLIS = 15_000;
const AT_REST = ["paused", "idle", "detached", "parked", "gone"];

/** @param {Scope} scope */
const rank = (scope) => (scope.state === "unsaved" ? -2 : AT_REST.indexOf(scope.state));

export class ScopeList {
  /** @type {Map<string, Scope>} */
  all = new Map();
  /** @type {Scope[]} */
  shown = [];
  /** @type {Set<string>} */
  stale = new Set();
  /** @type {Map<string, HTMLElement>} */
  rendered = new Map();
  loadedAt = -Infinity;
  selected = "";

  filter = h("input", { type: "search", placeholder: "Filter scopes", ariaLabel: "Filter scopes" });
  summary = h("p", "summary", "Loading…");
  rows = h("div", "rows");
  viewport = h("div", "viewport", this.rows);
  element = h("nav", "scopes", h("div", "tools", this.filter, this.summary), this.viewport);

  /**
   * @param {AbortSignal} signal
   * @param {(isLive: boolean) => void} report
   */
  constructor(signal, report) {
    this.filter.oninput = () => this.arrange();
    this.viewport.onscroll = () => this.draw();
    new ResizeObserver(() => this.draw()).observe(this.viewport);
    repeat(
      1000,
      signal,
      () => this.refresh(signal),
      () => report(false),
    );
    repeat(
      2000,
      signal,
      () => this.listen(signal, report),
      () => report(false),
    );
  }

  /**
   * @param {AbortSignal} signal
   * @param {(isLive: boolean) => void} report
   */
  async listen(signal, report) {
    for await (const { name, data } of events("events", { signal })) {
      report(true);
      if (name === "open" || name === "lagged") this.loadedAt = -Infinity;
      else this.stale.add(data.scope);
    }
    report(false);
  }

  /** @param {AbortSignal} signal */
  async refresh(signal) {
    const names = new Set(this.stale);
    for (const scope of this.all.values()) if (rank(scope) < 0 || scope.waiting) names.add(scope.scope);
    const age = performance.now() - this.loadedAt;
    const isReload = age > (names.size > MOST_ASKED_SINGLY ? Math.max(900, this.all.size / 2) : RELOAD_MILLIS);
    if (!isReload && (!names.size || names.size > MOST_ASKED_SINGLY)) return;
    this.stale.clear();
    if (isReload) await this.load(signal);
    else await Promise.all([...names].map((name) => this.ask(name, signal)));
    this.arrange();
  }

  /** @param {AbortSignal} signal */
  async load(signal) {
    /** @type {Scope[]} */
    let all = [];
    for (let count = PAGE; count === PAGE; ) {
      const page = await call("scopes", { query: { after: all.at(-1)?.scope ?? "", limit: PAGE }, signal });
      [all, count] = [all.concat(page), page.length];
    }
    this.all = new Map(all.map((scope) => [scope.scope, scope]));
    this.loadedAt = performance.now();
  }

  /**
   * @param {string} name
   * @param {AbortSignal} signal
   */
  async ask(name, signal) {
    try {
      this.all.set(name, await call(scopePath(name), { signal }));
    } catch (error) {
      if (!(error instanceof Problem && error.status === 404)) throw error;
      this.all.delete(name);
    }
  }

  /** Those in trouble or at work come first. */
  arrange() {
    const [wanted, all] = [this.filter.value.toLowerCase(), [...this.all.values()]];
    this.shown = all.filter((scope) => scope.scope.toLowerCase().includes(wanted) || scope.state === wanted);
    this.shown.sort((a, b) => rank(a) - rank(b) || (a.scope < b.scope ? -1 : 1));
    const count = (/** @type {(scope: Scope) => number} */ of) => all.reduce((sum, scope) => sum + of(scope), 0);
    const [busy, waiting] = [count((scope) => Number(rank(scope) === -1)), count((scope) => scope.waiting)];
    const total = `${all.length.toLocaleString()} ${all.length === 1 ? "scope" : "scopes"}`;
    fill(this.summary, `${total} · ${busy} at work · ${waiting} waiting`);
    this.draw();
  }

  /** @param {string} name */
  select(name) {
    this.selected = name;
    this.draw();
  }

  /** A row that has not changed keeps its element, so that a click or the focus on it is not lost. */
  draw() {
    const first = Math.max(0, Math.floor(this.viewport.scrollTop / ROW_HEIGHT) - 5);
    const inView = this.shown.slice(first, first + Math.ceil(this.viewport.clientHeight / ROW_HEIGHT) + 10);
    const before = this.rendered;
    this.rendered = new Map();
    for (const scope of inView) {
      const key = JSON.stringify([scope, scope.scope === this.selected]);
      this.rendered.set(key, before.get(key) ?? row(scope, scope.scope === this.selected));
    }
    const wanted = [...this.rendered.values()];
    if (!wanted.length && this.loadedAt > 0) wanted.push(note(this.all.size ? "No scope matches." : "No scopes yet."));
    for (const child of [...this.rows.children]) if (!wanted.some((kept) => kept === child)) child.remove();
    wanted.forEach((element, at) => {
      if (this.rows.children[at] !== element) this.rows.insertBefore(element, this.rows.children[at] ?? null);
    });
    this.rows.style.paddingTop = `${first * ROW_HEIGHT}px`;
    this.rows.style.height = `${this.shown.length * ROW_HEIGHT}px`;
  }
}

/**
 * @param {Scope} scope
 * @param {boolean} isSelected
 */
function row(scope, isSelected) {
  const holds = scope.holds.length && `holds: ${scope.holds.join(", ")}`;
  const facts = [scope.waiting && `${scope.waiting} waiting`, holds, scope.label].filter(Boolean);
  const link = { href: `#${new URLSearchParams({ scope: scope.scope })}`, title: scope.scope };
  return h(
    "a",
    { ...link, className: isSelected ? "row selected" : "row" },
    h("bdi", "name", scope.scope),
    badge(scope.state),
    h("span", "facts", facts.join(" · ") || `snapshot ${scope.snapshot ?? "–"} · ${bytes(scope.stored_bytes)}`),
  );
}
