// Requests to the server that sent this page, with the API key if it wants one.

import { byId } from "./dom.js";

byId("key-form").addEventListener("submit", (event) => {
  event.preventDefault();
  sessionStorage.setItem("key", byId("key").value);
  byId("key").value = "";
  byId("unlock").close();
});

export async function request(path, options = {}) {
  const key = sessionStorage.getItem("key");
  const headers = { "Content-Type": "application/json" };
  // A header carries bytes, which fetch takes as one character each.
  if (key) headers.Authorization = `Bearer ${String.fromCharCode(...new TextEncoder().encode(key))}`;
  const response = await fetch(path, { ...options, headers });
  if (response.status === 401 && key === sessionStorage.getItem("key")) askForKey(key !== null);
  if (!response.ok) throw new Error((await response.json()).error.message);
  return response;
}

export async function* events(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  for (let read = await reader.read(); !read.done; read = await reader.read()) {
    const lines = (unfinished + read.value).split("\n");
    unfinished = lines.pop();
    for (const line of lines.filter((line) => line.startsWith("data: "))) {
      if (line === "data: [DONE]") return;
      const event = JSON.parse(line.slice("data: ".length));
      if (event.error) throw new Error(event.error.message);
      yield event;
    }
  }
  throw new Error("The connection closed before the reply ended.");
}

function askForKey(wasRefused) {
  byId("key-refused").hidden = !wasRefused;
  if (!byId("unlock").open) byId("unlock").showModal();
}
