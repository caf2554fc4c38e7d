// The static page. `?model=URL` fills in the model, and `temperature` and `maxTokens` set those.

import { byId, element, isSendKey } from "../page/dom.js";
import { showMarkdown } from "../page/markdown.js";
import { forgetDownloads, load, whyUnsupported } from "./millrace.js";

const query = new URLSearchParams(location.search);
const settings = Object.fromEntries(
  ["temperature", "maxTokens"].filter((name) => query.has(name)).map((name) => [name, Number(query.get(name))]),
);
const url = byId("url", HTMLInputElement);
const file = byId("file", HTMLInputElement);
const input = byId("input", HTMLTextAreaElement);
const send = byId("send", HTMLButtonElement);
const stop = byId("stop", HTMLButtonElement);
const shown = byId("messages", HTMLElement);
const status = byId("status", HTMLElement);
const problem = byId("problem", HTMLElement);

/** @type {import("./millrace.js").Model | undefined} */
let model;
/** @type {import("./millrace.js").Message[]} */
let messages = [];
let running = new AbortController();

/** @param {string | null} text */
function complain(text) {
  problem.hidden = !text;
  problem.textContent = text;
}

/**
 * One task at a time, which the next one or the Stop button ends.
 * @param {(signal: AbortSignal) => Promise<void>} task
 */
async function run(task) {
  running.abort();
  running = new AbortController();
  const { signal } = running;
  complain(null);
  [send.hidden, stop.hidden] = [true, false];
  try {
    await task(signal);
  } catch (error) {
    if (signal === running.signal) status.textContent = "";
    if (!signal.aborted) complain(error instanceof Error ? error.message : String(error));
  }
  if (signal === running.signal) [send.hidden, stop.hidden, send.disabled] = [false, true, !model];
}

/** @param {import("./millrace.js").Source} source */
function open(source) {
  return run(async (signal) => {
    model?.close();
    model = undefined;
    status.textContent = "Starting";
    model = await load(source, {
      signal,
      onProgress({ task, done, total }) {
        status.textContent = `${task}: ${total ? `${Math.floor((100 * done) / total)}%` : `${Math.floor(done / 2 ** 20)} MiB`}`;
      },
    });
    status.textContent = `Ready, with a context of ${model.context.toLocaleString("en")} tokens`;
    input.focus();
  });
}

/** @param {AbortSignal} signal */
async function answer(signal) {
  const content = input.value;
  const reply = { role: /** @type {const} */ ("assistant"), content: "", reasoning: "" };
  const thought = element("div", { className: "thought" });
  const text = element("div", { className: "text" });
  const asked = element("article", { className: "user" }, element("div", { className: "text" }, content));
  const answered = element("article", { className: "assistant", ariaBusy: "true" }, text);
  const chat = messages;
  input.value = "";
  shown.append(asked, answered);
  try {
    for await (const event of model?.chat([...chat, { role: "user", content }], { ...settings, signal }) ?? []) {
      if (event.type === "text") {
        reply.content += event.text;
        showMarkdown(text, reply.content);
      } else if (event.type === "reasoning") {
        reply.reasoning += event.text;
        thought.textContent = reply.reasoning;
        text.before(thought);
      } else if (event.type === "finish" && event.reason === "context") {
        complain("The context is full. Start a new chat.");
      }
      answered.scrollIntoView({ block: "end" });
    }
  } finally {
    answered.ariaBusy = "false";
    if (reply.content || reply.reasoning) {
      chat.push({ role: "user", content }, reply);
    } else {
      // Nothing came of the message, so it goes back to where it can be changed.
      asked.remove();
      answered.remove();
      input.value ||= content;
    }
  }
}

byId("source", HTMLFormElement).onsubmit = (event) => {
  event.preventDefault();
  open(url.value.trim());
};
byId("composer", HTMLFormElement).onsubmit = (event) => {
  event.preventDefault();
  if (input.value.trim() && !send.hidden && model) run(answer);
};
input.addEventListener("keydown", (event) => {
  if (!isSendKey(event)) return;
  event.preventDefault();
  send.click();
});
byId("open", HTMLButtonElement).onclick = () => file.click();
file.onchange = () => file.files?.length && open([...file.files]);
stop.onclick = () => running.abort();
byId("new-chat", HTMLButtonElement).onclick = () => {
  if (model) running.abort();
  messages = [];
  shown.replaceChildren();
};
byId("forget", HTMLButtonElement).onclick = async () => {
  await forgetDownloads();
  status.textContent = "The downloads are deleted";
};

url.value = query.get("model") ?? "";
complain(await whyUnsupported());
