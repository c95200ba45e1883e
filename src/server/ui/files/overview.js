// What a scope is doing and has done: its turns' timelines, its processes and its audit trail.

import { call, repeat, scopePath } from "./api.js";
import { bytes, card, duration, fill, h, live, note, problem, table, time } from "./dom.js";

/** @typedef {{label: string?, at: string, ended: boolean, snapshot: number?, error: string?} & Record<`${string}_us`, number>} Turn */
/** @typedef {{pid: number, name: string?, elapsed_ms: number, cpu_ms: number, memory_bytes: number, command: string}} Process */
/** @typedef {{at: string, label: string?, duration_ms: number?, result: string?, command: string}} Command */

const PHASES = ["wait", "start", "lease", "drain", "save"];
const MOST_TURNS = 30;

/** @param {Turn} turn */
const total = (turn) => PHASES.reduce((sum, phase) => sum + turn[`${phase}_us`], 0);

/**
 * Each bar is its own turn's whole time, since one long turn would otherwise flatten the rest.
 * @param {Turn} turn
 */
function timeline(turn) {
  const phases = PHASES.filter((phase) => turn[`${phase}_us`] > 0).map((phase) => {
    const [micros, share] = [turn[`${phase}_us`], turn[`${phase}_us`] / total(turn)];
    const took = duration(micros / 1000);
    const part = h("span", { className: `phase ${phase}`, title: `${phase}: ${took}` }, share > 0.16 && took);
    part.style.flexGrow = String(share * 1000);
    return part;
  });
  const outcome = turn.error ?? (turn.ended ? (turn.snapshot ? `snapshot ${turn.snapshot}` : "not saved") : "running");
  return h(
    "div",
    "turn",
    h("span", "muted", time(turn.at)),
    h("bdi", { title: turn.label ?? "" }, turn.label ?? "–"),
    h("div", "bar", phases),
    h("span", "number", duration(total(turn) / 1000)),
    h("span", turn.error ? "failed" : "muted", outcome),
  );
}

/**
 * @param {string} scope
 * @param {AbortSignal} signal
 */
export function overview(scope, signal) {
  /**
   * @template T
   * @param {string} route
   * @param {(items: T[]) => import("./dom.js").Child | import("./dom.js").Child[]} render
   */
  function follow(route, render) {
    const [content, failure] = [h("div", "scroll", note("Loading…")), h("div", "")];
    const show = live(content, render);
    const ask = async () => {
      show(await call(`${scopePath(scope)}/${route}`, { signal }));
      fill(failure);
    };
    repeat(1000, signal, ask, (error) => fill(failure, problem(error)));
    return h("div", "", failure, content);
  }

  const turns = follow("turns", (/** @type {Turn[]} */ all) =>
    all.length ? all.slice(0, MOST_TURNS).map(timeline) : note("No turns since the server started."),
  );
  const processes = follow("processes", (/** @type {Process[]} */ all) => {
    const rows = all.map((it) => {
      const numbers = [duration(it.elapsed_ms), duration(it.cpu_ms), bytes(it.memory_bytes)];
      return [it.pid, it.name ?? "–", ...numbers, h("code", "", it.command)];
    });
    return table(["PID", "Name", "Elapsed", "CPU", "Memory", "Command"], rows, "Nothing is running.");
  });
  const commands = follow("commands?limit=50", (/** @type {Command[]} */ all) => {
    const rows = all.map((it) => {
      const took = it.duration_ms === null ? "–" : duration(it.duration_ms);
      return [time(it.at), it.label ?? "–", took, it.result ?? "–", h("code", "", it.command)];
    });
    const none = "Nothing is recorded. A template records commands with audit = true.";
    return table(["Time", "Label", "Took", "Result", "Command"], rows, none);
  });
  const legend = h(
    "div",
    "legend",
    PHASES.map((phase) => h("span", "", h("i", `phase ${phase}`), phase)),
  );
  return h("div", "stack", card("Turns", legend, turns), card("Processes", processes), card("Commands", commands));
}
