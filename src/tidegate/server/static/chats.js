// The list of chats, and which one is shown. The address ends in that one's id, so a reload returns to it.

import { Chat, chatEvents, heldChats } from "./chat.js";
import { byId, fromTemplate } from "./dom.js";
import { hideNotice, showNotice } from "./notices.js";
import { scrollToEnd } from "./scroll.js";
import * as store from "./store.js";
import { exportChats, importChats } from "./transfer.js";

export let currentChat = new Chat();

let drawnList = "";
let drawnHash = null;

const heldChat = (id) => [...heldChats].find((chat) => chat.conversation.id === id);
const unsavedChats = () => [...heldChats].filter((chat) => chat.saveFailure);

export async function startChats() {
  show(currentChat);
  await openFromAddress();
  chatEvents.addEventListener("change", draw);
  draw();
}

addEventListener("hashchange", openFromAddress);
addEventListener("beforeunload", (event) => unsavedChats().length && event.preventDefault());

for (const button of document.querySelectorAll(".new-chat")) {
  button.addEventListener("click", () => {
    if (location.hash) history.pushState(null, "", location.pathname + location.search);
    show(new Chat());
    byId("message").focus();
  });
}

for (const button of document.querySelectorAll(".export")) {
  button.addEventListener("click", async () => {
    const ids = (await summaries()).map(({ id }) => id);
    exportChats(await Promise.all(ids.map((id) => heldChat(id)?.conversation ?? store.load(id))));
  });
}

byId("import").addEventListener("click", () => byId("import-file").click());
byId("import-file").addEventListener("change", async ({ target }) => {
  const [file] = target.files;
  try {
    const added = await importChats(await file.text());
    showNotice(`Imported ${added} new ${added === 1 ? "chat" : "chats"} from ${file.name}.`, false);
  } catch (error) {
    const cause = error instanceof SyntaxError ? error.message : store.explainFailure(error);
    showNotice(`Nothing was imported from ${file.name}. ${cause}.`);
  }
  target.value = "";
  byId("chats").hidePopover();
  draw();
});

store.onChangeElsewhere(async (id) => {
  const chat = currentChat;
  const stored = id === chat.conversation.id && (await store.load(id));
  if (stored && !heldChats.has(chat)) chat.replace(stored);
  drawList();
});

async function openFromAddress() {
  const id = location.hash.slice(1);
  const stored = id && (await store.load(id).catch(reportFailure));
  if (id === location.hash.slice(1)) show(heldChat(id) ?? new Chat(stored || undefined));
}

function show(chat) {
  currentChat = chat;
  drawnHash = null;
  byId("turns").replaceChildren(chat.root);
  byId("chats").hidePopover();
  hideNotice();
  scrollToEnd();
  chatEvents.dispatchEvent(new Event("change"));
}

function draw() {
  const { id, messages, title } = currentChat.conversation;
  const hash = messages.length ? `#${id}` : "";
  // The address may already name a chat that is still being read, so it is written only when this chat's changes.
  if (hash !== drawnHash) history.replaceState(null, "", location.pathname + location.search + hash);
  drawnHash = hash;
  document.title = title ? `${title} · tidegate` : "tidegate";
  const [unsaved] = unsavedChats();
  byId("unsaved").hidden = !unsaved;
  if (unsaved) byId("unsaved-cause").textContent = store.explainFailure(unsaved.saveFailure);
  drawList();
}

// Returns the stored chats and the held ones, with the latest first.
async function summaries() {
  const all = new Map((await store.list().catch(() => [])).map((summary) => [summary.id, summary]));
  for (const { conversation } of heldChats) if (conversation.messages.length) all.set(conversation.id, conversation);
  return [...all.values()].sort((first, second) => second.updated - first.updated);
}

async function drawList() {
  const rows = (await summaries()).map(({ id, title }) => [id, title || "Untitled", id === currentChat.conversation.id]);
  if (drawnList === JSON.stringify(rows)) return; // Drawing it again would take the keyboard's focus away.
  drawnList = JSON.stringify(rows);
  const focused = document.activeElement.closest("#chat-list a")?.hash;
  byId("chat-list").replaceChildren(...rows.map((row) => listItem(...row)));
  [...byId("chat-list").querySelectorAll("a")].find((link) => link.hash === focused)?.focus();
}

function listItem(id, title, isCurrent) {
  const item = fromTemplate("chat-item");
  const [link, button] = item.children;
  Object.assign(link, { href: `#${id}`, textContent: title, title, ariaCurrent: isCurrent ? "page" : null });
  link.addEventListener("click", () => byId("chats").hidePopover());
  button.ariaLabel = `Delete ${title}`;
  button.addEventListener("click", () => confirm(`Delete “${title}”? This cannot be undone.`) && remove(id));
  return item;
}

async function remove(id) {
  const chat = heldChat(id);
  if (id === currentChat.conversation.id) show(new Chat());
  await (chat ? chat.delete() : store.remove(id).catch(reportFailure));
  for (const unsaved of unsavedChats()) unsaved.save(); // There may be room for it now.
  draw();
}

function reportFailure(error) {
  showNotice(`${store.explainFailure(error)}.`);
}
