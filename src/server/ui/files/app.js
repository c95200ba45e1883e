// Signs in, and shows the place that the address's fragment names.

import { call, token } from "./api.js";
import { fill, h, note, problem } from "./dom.js";
import { ScopeList } from "./scopes.js";
import { scopeView } from "./views.js";

let session = new AbortController();

const brand = () => h("a", { className: "brand", href: "#" }, h("img", { src: "icon.svg", alt: "" }), "Holdover");
const place = () => new URLSearchParams(location.hash.slice(1));

/** @param {unknown} [why] */
function signIn(why) {
  session.abort();
  token.forget();
  const field = h("input", { type: "password", id: "token", required: true, autocomplete: "off" });
  const onsubmit = (/** @type {Event} */ event) => {
    event.preventDefault();
    token.set(field.value.trim());
    start();
  };
  const content = [
    h("label", { htmlFor: "token" }, "A tenant's token, or the operator's"),
    field,
    Boolean(why) && problem(why),
    h("button", "primary", "Sign in"),
    note("On the server's machine, holdover ui prints a link that signs you in. The token stays in this tab."),
  ];
  fill(document.body, h("form", { className: "card sign-in", onsubmit }, brand(), content));
  field.focus();
}

async function start() {
  session.abort();
  session = new AbortController();
  const { signal } = session;
  try {
    await call("scopes", { query: { limit: 1 } });
  } catch (error) {
    return signIn(error);
  }
  addEventListener("signedout", () => signIn("The token is no longer accepted."), { signal });
  const [connection, main] = [h("span", "connection", "Connecting…"), h("main", "")];
  const list = new ScopeList(signal, (isLive) => {
    connection.classList.toggle("live", isLive);
    connection.textContent = isLive ? "Live" : "Reconnecting…";
  });
  const out = h("button", { onclick: () => signIn() }, "Sign out");
  fill(document.body, h("header", "top", brand(), connection, out), list.element, main);

  let view = new AbortController();
  const route = () => {
    view.abort();
    view = new AbortController();
    const scope = place().get("scope") ?? "";
    list.select(scope);
    document.title = scope ? `${scope} · Holdover` : "Holdover";
    const welcome = h("div", "welcome", note("Choose a scope to see its turns, its history and its files."));
    fill(main, scope ? scopeView(scope, view.signal, place()) : welcome);
  };
  signal.addEventListener("abort", () => view.abort());
  addEventListener("hashchange", route, { signal });
  route();
}

/** A link's token is taken out of the address, so that it is not shared with that. */
function takeToken() {
  const given = place().get("token");
  if (!given) return false;
  token.set(given);
  history.replaceState(null, "", location.pathname);
  return true;
}

addEventListener("hashchange", () => takeToken() && start());
if (takeToken() || token.get()) start();
else signIn();
