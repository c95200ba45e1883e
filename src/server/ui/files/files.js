// The files of one snapshot. Reading them takes no lease.

import { call, head, request, scopePath } from "./api.js";
import { bytes, fill, h, note, problem, table, time } from "./dom.js";

/** @typedef {{name: string, kind: string, size: number, mode: string, modified: string, target: string?}} File */

const MOST_ENTRIES = 2000;

/**
 * @param {string} scope
 * @param {AbortSignal} signal
 * @param {URLSearchParams} place
 */
export function files(scope, signal, place) {
  const [snapshot, path] = [place.get("snapshot") ?? "latest", place.get("path") ?? "/workspace"];
  const route = `${scopePath(scope)}/snapshots/${encodeURIComponent(snapshot)}/files`;
  const options = { query: { path }, signal };

  /**
   * @param {string} to
   * @param {string} name
   */
  function link(to, name, kind = "directory") {
    const href = `#${new URLSearchParams({ scope, tab: "files", snapshot, path: to, kind })}`;
    return h("a", { href }, h("bdi", "", name));
  }

  async function listing() {
    /** @type {File[]} */
    const all = await call(`${route}/list`, options);
    all.sort((a, b) => Number(b.kind === "directory") - Number(a.kind === "directory"));
    const rows = all.slice(0, MOST_ENTRIES).map(({ name, kind, size, mode, modified, target }) => {
      const [to, isFolder] = [`${path.replace(/\/$/, "")}/${name}`, kind === "directory"];
      const shown = target === null ? link(to, isFolder ? `${name}/` : name, kind) : `${name} → ${target}`;
      return [kind === "file" ? bytes(size) : "", mode, time(modified), shown];
    });
    const more = all.length > MOST_ENTRIES && note(`And ${(all.length - MOST_ENTRIES).toLocaleString()} more.`);
    return [table(["Size", "Mode", "Modified", "Name"], rows, "This folder is empty."), more];
  }

  async function content() {
    const { text, isCut } = await head(route, options);
    if (text.includes("\0")) return [note("This is not a text file.")];
    return [h("pre", "", text), isCut && note("The rest is left out. Download it to see all.")];
  }

  async function download() {
    // Its type is octet-stream, so that no browser takes it for a page of this origin.
    const href = URL.createObjectURL(await (await request(route, options)).blob());
    h("a", { href, download: path.split("/").pop() }).click();
    URL.revokeObjectURL(href);
  }

  const steps = path.split("/").filter(Boolean);
  const isFile = (place.get("kind") ?? "directory") !== "directory";
  const crumbs = steps.flatMap((step, at) => {
    const isLast = at === steps.length - 1;
    return [at > 0 && "/", isLast ? h("bdi", "", step) : link(`/${steps.slice(0, at + 1).join("/")}`, step)];
  });
  const body = h("div", "scroll tall", note("Loading…"));
  const save = h("button", { onclick: () => download().catch((error) => fill(body, problem(error))) }, "Download");
  const which = h("span", "muted", snapshot === "latest" ? "latest snapshot" : `snapshot ${snapshot}`);
  (isFile ? content() : listing()).catch(problem).then((shown) => fill(body, shown));
  const header = h("header", "", h("h2", "crumbs", link("/", "/"), crumbs), which, isFile && h("div", "actions", save));
  return h("div", "card", header, body);
}
