// One scope: its heading, which stays up to date, and its tabs.

import { call, repeat, scopePath } from "./api.js";
import { badge, bytes, fill, h, live, problem, time } from "./dom.js";
import { files } from "./files.js";
import { history } from "./history.js";
import { overview } from "./overview.js";
import { terminal } from "./terminal.js";

/** @type {Map<string, (scope: string, signal: AbortSignal, place: URLSearchParams) => HTMLElement>} */
const TABS = new Map(Object.entries({ overview, history, files, terminal }));

/** @param {import("./api.js").Scope} status */
function heading(status) {
  /** @type {[string, string | number | null][]} */
  const facts = [
    ["Lease", status.label],
    ["Waiting", status.waiting],
    ["Holds", status.holds.join(", ") || null],
    ["Template", status.template],
    ["Snapshot", status.snapshot],
    ["Stored", bytes(status.stored_bytes)],
    ["Last used", status.used_at && time(status.used_at)],
  ];
  return [
    h("h1", "", h("bdi", "", status.scope), badge(status.state)),
    h(
      "dl",
      "",
      facts.map(([name, value]) => h("div", "", h("dt", "", name), h("dd", "", value ?? "–"))),
    ),
    status.save_error !== null && problem(`The last save failed: ${status.save_error}`),
  ];
}

/**
 * @param {string} scope
 * @param {AbortSignal} signal
 * @param {URLSearchParams} place
 */
export function scopeView(scope, signal, place) {
  const [head, failure] = [h("div", "heading"), h("div", "")];
  const show = live(head, heading);
  const refresh = async () => {
    show(await call(scopePath(scope), { signal }));
    fill(failure);
  };
  repeat(1000, signal, refresh, (error) => fill(failure, problem(error)));
  const chosen = place.get("tab") ?? "overview";
  const tabs = [...TABS.keys()].map((tab) => {
    return h(
      "a",
      { href: `#${new URLSearchParams({ scope, tab })}`, className: tab === chosen ? "selected" : "" },
      tab,
    );
  });
  return [head, failure, h("nav", "tabs", tabs), (TABS.get(chosen) ?? overview)(scope, signal, place)];
}
