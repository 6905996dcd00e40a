import { signIn } from "../api.js";
import { h } from "../dom.js";
import { command, errorBox } from "../widgets.js";

export function signInPage(view) {
  view.title = "Sign in";
  const onsubmit = (event) => {
    event.preventDefault();
    const key = event.target.elements.key.value.trim();
    view.submit(() => signIn(key));
  };
  const input = h("input", { name: "key", type: "password", required: true, autocomplete: "current-password" });
  return h(
    "form.card.sign-in",
    { onsubmit },
    h("h1", "Sign in"),
    h("label.field", "API key", input),
    h("", view.state.error && errorBox(view.state.error)),
    h("button.primary", "Sign in"),
    h("p.muted", "Or open the link that the daemon printed when it started. For a new one, run this beside it:"),
    command("trialyard keys link"),
  );
}
