// What the page does without the server.

// Gradio shows a bare "Error" for a reply that it doesn't expect. After a reload, the server asks for its key. After a failed
// fetch, Gradio says that the connection is lost, and reloads when it is back.
const plainFetch = window.fetch;
let refusalNotice = "";
window.fetch = async (...request) => {
  const reply = await plainFetch(...request);
  if (reply.status === 401) location.reload();
  if ([502, 503, 504].includes(reply.status)) throw new TypeError("A proxy can't reach the server.");
  if ([400, 413].includes(reply.status)) {
    const refusal = await reply.clone().json().catch(() => null); // a proxy's is no JSON
    const textContent = refusal?.error.message ?? "The message is too large to send.";
    refusalNotice = Object.assign(document.createElement("div"), { role: "alert", textContent }).outerHTML;
  }
  return reply;
};

// Two controls can change at once, and Gradio then gives both the preferences as they were before.
let latest = {};

function keep(kept, changes) {
  return (latest = { ...kept, ...latest, ...changes });
}

function keepSliders(kept, model, change) {
  const { moved } = keep(kept, {});
  return keep(kept, { moved: { ...moved, [model]: change(moved?.[model]) } });
}

// The server may have lost a model since the last visit.
function restore(kept, names) {
  const { model, compared_with, system_prompt = "", probabilities = false } = keep(kept, {});
  const known = (name, otherwise) => (names.includes(name) ? name : otherwise);
  return [known(model, names[0]), known(compared_with, ""), system_prompt, probabilities];
}

// Sends a transcript's buttons to the server. When the transcript changes, what was unfolded stays so, and its end stays in view.
function follow(transcript, trigger, watch) {
  const unfolded = new Set();
  let atEnd = true;

  transcript.addEventListener("click", ({ target }) => {
    const fold = target.closest("details");
    if (target.matches("summary") && fold.id) unfolded[fold.open ? "delete" : "add"](fold.id);
    if (!target.dataset.action) return;
    atEnd = true;
    trigger("click", { ...target.dataset, edited: fold?.querySelector("textarea").value ?? "" });
  });
  transcript.onscroll = () => (atEnd = transcript.scrollHeight - transcript.scrollTop - transcript.clientHeight < 40);
  watch("value", () => {
    for (const fold of transcript.querySelectorAll("details")) fold.open = unfolded.has(fold.id);
    for (const box of transcript.querySelectorAll("textarea")) box.value = box.defaultValue;
    requestAnimationFrame(() => atEnd && transcript.scrollTo(0, transcript.scrollHeight));
  });
}
