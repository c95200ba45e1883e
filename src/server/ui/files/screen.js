// The screen of a terminal: the part of xterm's control sequences that shells, pagers and editors use.

import { h } from "./dom.js";

/** @typedef {{color?: string, background?: string, bold?: boolean, dim?: boolean, underline?: boolean, inverse?: boolean}} Pen */
/** @typedef {[string, Pen]} Cell */

const SCROLLBACK = 2000;
const LONGEST_SEQUENCE = 4096;

/** @type {Pen} */
const PLAIN = {};
const ESCAPE = "\x1b";
const BELL = "\x07";
const SEQUENCE = new RegExp(
  `^${ESCAPE}(?:\\[([?>=]?)([\\d;:]*)[ -/]*([@-~])|[\\]P_^][^${BELL}${ESCAPE}]*(?:${BELL}|${ESCAPE}\\\\)|[ -/]+[0-~]|([^[\\]P_^ -/]))`,
);
const WIDE = /[\u1100-\u115f\u2e80-\ua4cf\uac00-\ud7a3\uf900-\ufaff\uff00-\uff60]|\p{Emoji_Presentation}/u;

/** @param {number} index One of xterm's 256. */
function palette(index) {
  if (index < 16) return `var(--ansi-${index % 8})`;
  const level = (/** @type {number} */ step) => (Math.floor((index - 16) / step) % 6) * 51;
  return `rgb(${index < 232 ? [36, 6, 1].map(level) : Array(3).fill(8 + (index - 232) * 10)})`;
}

/**
 * @param {Pen} before
 * @param {number[]} codes
 */
function restyled(before, codes) {
  let pen = { ...before };
  for (let code = codes.shift(); code !== undefined; code = codes.shift()) {
    const key = Math.floor(code / 10) % 6 === 3 ? "color" : "background";
    if (code === 0) pen = {};
    else if (code === 1) pen.bold = true;
    else if (code === 2) pen.dim = true;
    else if (code === 22) pen.bold = pen.dim = false;
    else if (code === 4 || code === 24) pen.underline = code === 4;
    else if (code === 7 || code === 27) pen.inverse = code === 7;
    else if (code === 38 || code === 48) {
      pen[key] = codes.shift() === 5 ? palette(codes.shift() ?? 0) : `rgb(${codes.splice(0, 3)})`;
    } else if ((code >= 30 && code < 50) || (code >= 90 && code < 108)) {
      pen[key] = code % 10 === 9 ? undefined : palette(code % 10);
    }
  }
  return pen;
}

/**
 * @param {Cell[]} line
 * @param {number} cursor Its column, or -1.
 */
function drawn(line, cursor) {
  const element = h("div", "");
  let end = line.length;
  while (end > cursor + 1 && line[end - 1][0] === " " && line[end - 1][1] === PLAIN) end--;
  for (let from = 0, to = 1; from < end; from = to++) {
    const pen = line[from][1];
    while (to < end && line[to][1] === pen && to !== cursor && from !== cursor) to++;
    const text = line.slice(from, to).map(([character]) => character);
    const classes = Object.entries({ ...pen, cursor: from === cursor }).filter(([, value]) => value === true);
    const span = h("span", classes.map(([name]) => name).join(" "), text.join(""));
    const colors = [pen.color ?? "var(--screen-text)", pen.background ?? (pen.inverse ? "var(--screen)" : "")];
    [span.style.color, span.style.backgroundColor] = pen.inverse ? colors.reverse() : colors;
    element.append(span);
  }
  return element;
}

export class Screen {
  past = h("div", "");
  present = h("div", "");
  x = 0;
  y = 0;
  pen = PLAIN;
  saved = { x: 0, y: 0, pen: PLAIN };
  /** @type {Cell[][]?} The usual screen, while a program has the other one. */
  main = null;
  /** @type {Cell[][]} Lines that have scrolled off, and have no element yet. */
  scrolled = [];
  /** @type {Set<number>} */
  modes = new Set([7, 25]);
  unfinished = "";
  isDrawDue = false;

  /**
   * @param {HTMLElement} element
   * @param {{columns: number, rows: number}} size
   * @param {(text: string) => void} answer Takes what a program asked of its terminal.
   */
  constructor(element, { columns, rows }, answer) {
    this.element = element;
    this.columns = columns;
    this.rows = rows;
    this.answer = answer;
    this.top = 0;
    this.bottom = rows - 1;
    this.lines = this.blankLines(rows);
    element.replaceChildren(this.past, this.present);
  }

  /**
   * @param {number} count
   * @returns {Cell[]}
   */
  blanks(count) {
    return Array(Math.max(count, 0)).fill([" ", this.pen.background ? { background: this.pen.background } : PLAIN]);
  }

  /** @param {number} count */
  blankLines(count) {
    return Array.from({ length: count }, () => this.blanks(this.columns));
  }

  /** @param {string} output */
  write(output) {
    const text = this.unfinished + output;
    this.unfinished = "";
    for (let at = 0; at < text.length; ) {
      const character = String.fromCodePoint(text.codePointAt(at) ?? 0);
      const sequence = character === ESCAPE ? SEQUENCE.exec(text.slice(at, at + LONGEST_SEQUENCE)) : null;
      if (sequence) this.control(sequence);
      else if (character !== ESCAPE) this.put(character);
      else if (text.length - at < LONGEST_SEQUENCE && !text.includes("\n", at)) {
        this.unfinished = text.slice(at);
        break;
      }
      at += (sequence?.[0] ?? character).length;
    }
    if (!this.isDrawDue) requestAnimationFrame(() => this.draw());
    this.isDrawDue = true;
  }

  /** @param {string} character */
  put(character) {
    if (character === "\n") this.down();
    else if (character === "\r") this.x = 0;
    else if (character === "\b") this.move(Math.min(this.x, this.columns - 1) - 1, this.y);
    else if (character === "\t") this.move(this.x + 8 - (this.x % 8), this.y);
    else if (character >= " " && !/[\p{Cc}\p{Cf}\p{Mn}]/u.test(character)) {
      const width = character > "\u10ff" && WIDE.test(character) ? 2 : 1;
      if (this.x + width > this.columns) {
        this.x = this.modes.has(7) ? 0 : this.columns - width;
        if (this.modes.has(7)) this.down();
      }
      this.lines[this.y][this.x++] = [character, this.pen];
      if (width === 2) this.lines[this.y][this.x++] = ["", this.pen];
    }
  }

  down() {
    if (this.y !== this.bottom) return this.move(this.x, this.y + 1);
    if (this.top === 0 && !this.main && this.scrolled.push(this.lines[0]) > SCROLLBACK) this.scrolled.shift();
    this.scroll(this.top, 1);
  }

  /**
   * Moves the lines from `from` to the region's end up, or with a negative count down.
   * @param {number} from
   * @param {number} count
   */
  scroll(from, count) {
    if (from > this.bottom) return;
    const moved = Math.min(Math.abs(count), this.bottom - from + 1);
    const [out, into] = count > 0 ? [from, this.bottom + 1 - moved] : [this.bottom + 1 - moved, from];
    this.lines.splice(out, moved);
    this.lines.splice(into, 0, ...this.blankLines(moved));
  }

  /**
   * @param {number} x
   * @param {number} y
   */
  move(x, y) {
    this.x = Math.max(0, Math.min(x, this.columns - 1));
    this.y = Math.max(0, Math.min(y, this.rows - 1));
  }

  /**
   * @param {number} from
   * @param {number} to
   */
  erase(from, to) {
    const end = Math.min(to, this.columns);
    this.lines[this.y].splice(from, Math.max(end - from, 0), ...this.blanks(end - from));
  }

  /** @param {RegExpExecArray} sequence */
  control([, prefix, parameters = "", final, single]) {
    const numbers = parameters.split(/[;:]/).map((number) => Math.min(Number(number), 9999));
    const [{ x, y }, [first, second]] = [this, numbers];
    const [count, line] = [first || 1, this.lines[y]];
    const save = () => Object.assign(this.saved, { x, y, pen: this.pen });
    const restore = () => Object.assign(this, this.saved);
    if (prefix === "?" && (final === "h" || final === "l")) {
      for (const mode of numbers) this.setMode(mode, final === "h");
    }
    /** @type {Record<string, () => unknown>} */
    const actions = {
      "[A": () => this.move(x, y - count),
      "[B": () => this.move(x, y + count),
      "[C": () => this.move(x + count, y),
      "[D": () => this.move(x - count, y),
      "[E": () => this.move(0, y + count),
      "[F": () => this.move(0, y - count),
      "[G": () => this.move(count - 1, y),
      "[d": () => this.move(x, count - 1),
      "[H": () => this.move((second || 1) - 1, count - 1),
      "[f": () => actions["[H"](),
      "[K": () => this.erase(first ? 0 : x, first === 1 ? x + 1 : this.columns),
      "[J": () => this.eraseScreen(first, actions["[K"]),
      "[X": () => this.erase(x, x + count),
      "[P": () => line.push(...this.blanks(line.splice(x, count).length)),
      "[@": () => [line.splice(x, 0, ...this.blanks(count)), line.splice(this.columns)],
      "[L": () => this.scroll(y, -count),
      "[M": () => this.scroll(y, count),
      "[S": () => this.scroll(this.top, count),
      "[T": () => this.scroll(this.top, -count),
      "[r": () => this.setRegion(count - 1, Math.min(second || this.rows, this.rows) - 1),
      "[m": () => Object.assign(this, { pen: first || second ? restyled(this.pen, numbers) : PLAIN }),
      "[n": () => first === 6 && this.answer(`${ESCAPE}[${y + 1};${x + 1}R`),
      "[s": save,
      "[u": restore,
      7: save,
      8: restore,
      D: () => this.down(),
      M: () => (y === this.top ? this.scroll(y, -1) : this.move(x, y - 1)),
    };
    actions[final ? `[${prefix}${final}` : single]?.();
  }

  /**
   * @param {number} part 0 is below the cursor, 1 above, 2 all, and 3 the scrollback.
   * @param {() => unknown} eraseLine
   */
  eraseScreen(part, eraseLine) {
    if (part === 3) {
      this.scrolled = [];
      return this.past.replaceChildren();
    }
    const [from, to] = [part ? 0 : this.y + 1, part === 1 ? this.y : this.rows];
    this.lines.splice(from, to - from, ...this.blankLines(to - from));
    eraseLine();
  }

  /**
   * @param {number} top
   * @param {number} bottom
   */
  setRegion(top, bottom) {
    if (top < bottom) Object.assign(this, { top, bottom, x: 0, y: 0 });
  }

  /**
   * @param {number} mode
   * @param {boolean} isOn
   */
  setMode(mode, isOn) {
    this.modes[isOn ? "add" : "delete"](mode);
    if (![47, 1047, 1049].includes(mode) || isOn === Boolean(this.main)) return;
    if (isOn) this.saved = { x: this.x, y: this.y, pen: this.pen };
    else Object.assign(this, this.saved);
    [this.main, this.lines] = this.main ? [null, this.main] : [this.lines, this.blankLines(this.rows)];
  }

  draw() {
    const { element, past } = this;
    const isAtEnd = element.scrollHeight - element.scrollTop - element.clientHeight < 30;
    past.append(...this.scrolled.splice(0).map((line) => drawn(line, -1)));
    for (let extra = past.childElementCount - SCROLLBACK; extra > 0; extra--) past.firstChild?.remove();
    const cursor = this.modes.has(25) ? Math.min(this.x, this.columns - 1) : -1;
    this.present.replaceChildren(...this.lines.map((line, y) => drawn(line, y === this.y ? cursor : -1)));
    if (isAtEnd) element.scrollTop = element.scrollHeight;
    this.isDrawDue = false;
  }
}
