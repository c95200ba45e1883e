// Builds elements and formats values. Strings only ever become text nodes.

/** @typedef {Node | string | number | false | null | undefined} Child */

/**
 * @template {keyof HTMLElementTagNameMap} Tag
 * @param {Tag} tag
 * @param {string | Partial<Omit<HTMLElementTagNameMap[Tag], "style">>} properties Or only its classes.
 * @param {...(Child | Child[])} children
 */
export function h(tag, properties, ...children) {
  const element = document.createElement(tag);
  Object.assign(element, typeof properties === "string" ? { className: properties } : properties);
  fill(element, ...children);
  return element;
}

/**
 * @param {Element} element
 * @param {...(Child | Child[])} children
 */
export function fill(element, ...children) {
  const present = children.flat().filter((child) => child !== false && child != null);
  element.replaceChildren(...present.map((child) => (child instanceof Node ? child : String(child))));
}

/**
 * Fills an element again only if its data has changed, which spares a selection or a scroll in it.
 * @template T
 * @param {Element} element
 * @param {(data: T) => Child | Child[]} render
 */
export function live(element, render) {
  let shown = "";
  return (/** @type {T} */ data) => {
    const now = JSON.stringify(data);
    if (now !== shown) fill(element, render(data));
    shown = now;
  };
}

/**
 * @param {string[]} header
 * @param {Child[][]} rows
 * @param {string} ifEmpty
 */
export function table(header, rows, ifEmpty) {
  if (!rows.length) return note(ifEmpty);
  const head = h(
    "tr",
    "",
    header.map((name) => h("th", "", name)),
  );
  const body = rows.map((row) =>
    h(
      "tr",
      "",
      row.map((cell) => h("td", "", cell)),
    ),
  );
  return h("table", "", h("thead", "", head), h("tbody", "", body));
}

/** @param {string} text */
export const note = (text) => h("p", "note", text);

/** @param {string} state */
export const badge = (state) => h("span", `badge ${state}`, state.replace("_", " "));

/**
 * @param {string} title
 * @param {...Child} content
 */
export const card = (title, ...content) => h("section", "card", h("h2", "", title), ...content);

/** @param {unknown} error */
export const problem = (error) => h("p", "problem", error instanceof Error ? error.message : String(error));

/** @param {number} count */
export function bytes(count) {
  const power = Math.min(4, Math.floor(Math.log2(Math.max(count, 1)) / 10));
  return `${(count / 1024 ** power).toFixed(power ? 1 : 0)} ${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
}

/** @param {number} millis */
export function duration(millis) {
  if (millis < 1000) return `${millis.toFixed(millis < 10 && millis % 1 ? 1 : 0)} ms`;
  if (millis < 90_000) return `${(millis / 1000).toFixed(1)} s`;
  return millis < 5_400_000 ? `${Math.round(millis / 60_000)} min` : `${(millis / 3_600_000).toFixed(1)} h`;
}

/** @param {string} stamp */
export function time(stamp) {
  const date = new Date(stamp);
  const isToday = date.toDateString() === new Date().toDateString();
  return isToday ? date.toLocaleTimeString() : date.toLocaleString([], { dateStyle: "medium", timeStyle: "short" });
}

/**
 * Asks before something that changes files.
 * @param {string} question
 * @param {string} action
 * @returns {Promise<boolean>}
 */
export function confirmed(question, action) {
  const cancel = h("button", { onclick: () => dialog.close() }, "Cancel");
  const go = h("button", { className: "primary", onclick: () => dialog.close("yes") }, action);
  const dialog = h("dialog", "", h("p", "", question), h("div", "actions", cancel, go));
  document.body.append(dialog);
  dialog.showModal();
  return new Promise((resolve) => {
    dialog.onclose = () => {
      dialog.remove();
      resolve(dialog.returnValue === "yes");
    };
  });
}
