"""The web page, in Chromium, against a server with the scripted engine."""

import json
import random
from urllib.parse import urlsplit

import pytest

from tests.support.browser import browsing
from tests.support.scripted import FAIL, HANG, PAUSE
from tests.support.serving import eventually, serving, write_chat_model

MARKUP = "<img src=x onerror=alert(1)><b>bold</b>"
CODE = 'def tide(height):\n\treturn height < 3 and "low"  \n\n# the end'
ANSWER = (
    f"# Tides\n\n- one\n- **two**\n\n| Port | Range |\n|---|--:|\n| Avonmouth | 14 |\n\n```python\n{CODE}\n```\nDone."
)
GIB = 2**30
FILL_STORAGE = """(async () => {
    const opening = indexedDB.open("filler");
    opening.onupgradeneeded = () => opening.result.createObjectStore("bytes", { autoIncrement: true });
    await new Promise((resolve) => (opening.onsuccess = resolve));
    for (let size = 32768; size >= 1024; ) {
        const writing = opening.result.transaction("bytes", "readwrite");
        writing.objectStore("bytes").add(crypto.getRandomValues(new Uint8Array(size)));
        const { type } = await new Promise((resolve) => (writing.oncomplete = writing.onabort = resolve));
        if (type === "abort") size /= 2;
    }
})()"""


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = write_chat_model(tmp_path_factory.mktemp("page") / "model")
    with serving(folder, "--model-name", MARKUP, "-c", "20000", "--enable-sleep-mode") as server:
        yield server


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    with browsing(tmp_path_factory.mktemp("profile")) as browser:
        yield browser


@pytest.fixture
def tab(browser, server):
    """In no test may the page throw, break its content security policy, or ask another host for anything."""
    with browser.tab() as tab:
        tab.open(server.url)
        yield tab
        assert not tab.seen("Runtime.exceptionThrown")
        assert not [logged for logged in tab.seen("Log.entryAdded") if logged["entry"]["source"] == "security"]
        assert {urlsplit(sent["url"]).hostname for sent in requests(tab)} == {"127.0.0.1"}


def requests(tab, path=""):
    return [sent["request"] for sent in tab.seen("Network.requestWillBeSent") if sent["request"]["url"].endswith(path)]


def shows(tab, selector, *texts):
    """Waits until exactly these texts are displayed."""
    eventually(lambda: tab.texts(selector) == list(texts))


def notice(tab):
    eventually(lambda: tab.centre("#notice-text"))
    return tab.texts("#notice-text")[0]


def ask(tab, text):
    replies = len(tab.texts(".reply"))
    tab.enter("#message", text)
    eventually(lambda: len(tab.texts(".reply[aria-busy=false] .retry")) == replies + 1 and not tab.texts("#stop"))


def says(server, *answers):
    return server.script(*(f"</think>{answer}" for answer in answers))


def resume(server):
    (server.folder / "resume").touch()


def draft(tab):
    return tab.on("#message", "node.value")


def stored(tab):
    """The contents of the messages of each stored chat, in the order of their titles."""
    script = """import("./static/store.js").then(async (store) => {
        const summaries = (await store.list()).sort((a, b) => a.title.localeCompare(b.title) || a.updated - b.updated);
        return Promise.all(summaries.map(async ({ id }) => (await store.load(id)).messages.map((m) => m.content)));
    })"""
    return tab.run(script)


def import_chat(tab, folder, contents, **fields):
    messages = [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(contents)]
    chat = {"id": "imported", "title": "Imported", "updated": 0, "messages": messages}
    file = {"format": "tidegate-chats", "version": 1, "conversations": [chat]} | fields
    (folder / "chats.json").write_text(json.dumps(file), "utf-8-sig")
    tab.choose_file("#import-file", folder / "chats.json")


def export(tab, folder, button):
    tab.browser.call("Browser.setDownloadBehavior", behavior="allow", downloadPath=str(folder), **tab.context)
    tab.click(button)
    return eventually(lambda: [path for path in folder.glob("tidegate-chats-*.json") if path.stat().st_size])[0]


def test_the_origin_rules_cover_the_page(server):
    assert "default-src 'self'" in server.http.get("/").headers["content-security-policy"]
    for path in ("/", "/status", "/markdown"):
        assert server.http.get(path, headers={"Host": "stranger.example"}).status_code == 403


def test_markdown_refuses_what_is_not_a_list_of_texts_or_is_too_long(server):
    for texts, cause in ([1], "texts.0"), (["a" * 1_000_001], "1,000,000 characters"), ([""] * 1001, "1,000 texts"):
        response = server.post("/markdown", texts=texts)
        assert response.status_code == 400 and cause in response.text


def test_an_answer_is_markdown_and_copies_exactly(server, tab):
    ask(tab, question := says(server, ANSWER))
    shows(tab, ".answer :is(h1, li, td.right, .name), .answer > p", "Tides", "one", "two", "14", "tide", "Done.")
    tab.browser.call(
        "Browser.grantPermissions", permissions=["clipboardReadWrite", "clipboardSanitizedWrite"], **tab.context
    )
    tab.run("window.clipboard = navigator.clipboard")
    for has_clipboard_api in (True, False):
        if not has_clipboard_api:  # as on a phone that reaches the server over plain HTTP
            tab.run("Object.defineProperty(navigator, 'clipboard', { value: undefined })")
        for button, text in {".copy-code": CODE, ".reply .copy": ANSWER, ".user .copy": question}.items():
            tab.click(button)
            eventually(lambda text=text: tab.run("clipboard.readText()") == text)


def test_html_stays_text_and_the_reasoning_is_kept(server, tab):
    links = "[run](javascript:alert(1)) ![map](http://127.0.0.1:1/map.png)"
    question = server.script(f"Hm, {MARKUP}</think>{MARKUP}\n```html\n  {MARKUP}\n```\n{links}", "</think>Again.")
    ask(tab, question := MARKUP + question)
    shows(tab, ".answer > *", MARKUP, f"  {MARKUP}", "[run](javascript:alert(1)) map")
    assert (tab.texts(".question"), tab.texts("#chat-list a"), tab.texts(".reasoning")) == ([question], [question], [])
    tab.click(".reply summary")
    assert tab.texts(".reasoning") == [f"Hm, {MARKUP}"]
    assert "(3 cached)" in tab.texts(".reply .note")[0]

    ask(tab, "And?")
    assert f"<think>Hm, {MARKUP}</think>" in server.last_prompt
    shows(tab, "#model", MARKUP)
    assert tab.run("document.querySelectorAll('b, [onerror], article img').length") == 0


def test_streaming_leaves_the_selection_the_finished_blocks_and_the_scroll_position_alone(server, tab):
    start = "".join(f"Paragraph {number}.\n\n" for number in range(40))
    more = "".join(f"\n\nLater {number}." for number in range(10))
    tab.enter("#message", says(server, f"{start}The tide **is{PAUSE} high** now.{PAUSE}{more}{PAUSE}\n\nEnd.\n\nOver."))
    shows(tab, ".answer > :last-child", "The tide **is")
    eventually(lambda: tab.centre(".reply .note"))
    tab.on(".answer > :first-child", "void (window.first = node.firstChild)")
    tab.on(".answer > :last-child", "getSelection().setBaseAndExtent(node.firstChild, 4, node.firstChild, 8)")
    resume(server)
    shows(tab, ".answer strong", "is high")
    assert tab.run("getSelection().toString()") == "tide"

    tab.run("getSelection().empty()")
    tab.call("Input.dispatchMouseEvent", type="mouseWheel", deltaX=0, deltaY=-100, **tab.centre("#scroller"))
    eventually(lambda: tab.on("#scroller", "node.scrollHeight - node.scrollTop - node.clientHeight") >= 99)
    top = tab.on("#scroller", "node.scrollTop")
    resume(server)
    shows(tab, ".answer > :last-child", "Later 9.")
    eventually(lambda: tab.centre("#to-end"))
    assert tab.on("#scroller", "node.scrollTop") == pytest.approx(top, abs=1) and tab.run("first.isConnected")
    tab.click("#to-end")
    resume(server)
    eventually(lambda: tab.centre(".retry") and tab.texts(".answer > :last-child") == ["Over."])


def test_selected_code_gets_its_colours_only_when_the_selection_ends(server, tab):
    tab.enter("#message", says(server, f"```python\nimport os\n{PAUSE}os.sync()\n```\nDone."))
    shows(tab, ".answer code", "import os")
    tab.on(".answer code", "getSelection().setBaseAndExtent(node.firstChild, 0, node.firstChild, 9)")
    resume(server)
    shows(tab, ".answer > p", "Done.")
    assert (tab.run("getSelection().toString()"), tab.texts(".keyword")) == ("import os", [])
    assert tab.texts(".answer code") == ["import os\nos.sync()"]
    tab.run("getSelection().empty()")
    shows(tab, ".keyword", "import")


def test_a_double_click_on_send_sends_once_and_only_stop_stops(server, tab):
    tab.fill("#message", question := says(server, f"Begun{PAUSE} and going{PAUSE} on."))
    tab.click("#send", times=2)
    shows(tab, ".answer > p", "Begun")
    resume(server)
    shows(tab, ".answer > p", "Begun and going")
    tab.click("#stop")
    shows(tab, ".reply .note", "Stopped")
    eventually(lambda: server.metric("requests_running") == 0 and stored(tab) == [[question, "Begun and going"]])


def test_a_reload_keeps_the_chat_the_draft_and_an_unfinished_reply(server, tab):
    ask(tab, question := says(server, "*First.*", f"S{PAUSE}econd."))
    tab.enter("#message", "And?")
    eventually(lambda: stored(tab) == [[question, "*First.*", "And?", "S"]])
    tab.fill("#message", "Half a thought")
    tab.reload()
    shows(
        tab,
        ".question, .answer em, .reply:last-child :is(.answer, .note)",
        question,
        "First.",
        "And?",
        "S",
        "Unfinished",
    )
    assert draft(tab) == "Half a thought"


def test_two_tabs_share_the_chats_and_neither_overwrites_the_other(server, tab):
    ask(tab, question := says(server, "One.", f"T{PAUSE}wo.", "Three."))
    other = tab.sibling()
    other.open(server.url)
    other.click("#chat-list a")
    tab.enter("#message", "From the first")
    shows(other, ".answer", "One.", "T")
    ask(other, "From the second")
    resume(server)
    begun = [question, "One.", "From the first"]
    eventually(lambda: sorted(stored(tab)) == [[*begun, "T", "From the second", "Three."], [*begun, "Two."]])
    shows(other, "#chat-list a", question, question)


def test_a_reply_goes_on_behind_a_new_chat(server, tab):
    tab.enter("#message", first := "A " + says(server, f"Slow{PAUSE}ly."))
    shows(tab, ".answer", "Slow")
    tab.click(".new-chat")
    ask(tab, second := "B " + says(server, "Quick."))
    resume(server)
    eventually(lambda: stored(tab) == [[first, "Slowly."], [second, "Quick."]])
    tab.click("#chat-list li:last-child a")
    shows(tab, ".answer", "Slowly.")


def test_a_save_does_not_cancel_the_opening_of_another_chat(server, tab):
    ask(tab, "A " + says(server, "First."))
    tab.click(".new-chat")
    ask(tab, "B " + says(server, "Second."))
    # A reply under way is saved every second, so that can happen while the chosen chat is being read.
    tab.run("""import("./static/chats.js").then((chats) => {
        addEventListener("hashchange", () => chats.currentChat.save());
    })""")
    tab.click("#chat-list li:last-child a")
    shows(tab, ".answer", "First.")
    tab.reload()
    shows(tab, ".answer", "First.")


def test_retry_and_edit_replace_the_last_turn_and_branch_from_an_earlier_one(server, tab):
    ask(tab, question := "A " + says(server, "One.", "Two."))
    ask(tab, "Tpyo")
    script = server.folder / f"{question.partition('-')[2]}.json"
    script.write_text(json.dumps([FAIL]))
    tab.click(".reply:last-child .retry")
    assert notice(tab).startswith("It cannot be done.")
    shows(tab, ".answer", "One.", "Two.")

    tab.click(".user:nth-child(3) .edit")
    tab.enter(".editing textarea", "Typo")
    eventually(lambda: len(requests(tab, "completions")) == 4 and tab.texts(".editing") and notice(tab))
    assert tab.on(".editing textarea", "node.value") == "Typo"
    script.write_text(json.dumps(["</think>Again."]))
    tab.press("Enter")
    eventually(lambda: stored(tab) == [[question, "One.", "Typo", "Again."]] and not tab.texts("#stop"))

    tab.click(".retry")
    eventually(lambda: stored(tab) == [[question, "One.", "Typo", "Again."], [question, "Again."]])
    shows(tab, ".question, .answer", question, "Again.")


def test_chats_can_be_exported_deleted_and_imported(server, tab, tmp_path):
    ask(tab, question := says(server, "Kept é🌊."))
    file = export(tab, tmp_path, "#chats .export")
    tab.click(".delete")
    eventually(lambda: stored(tab) == [] and tab.texts("#chat-list a, article") == [])
    for added in ("1 new chat", "0 new chats"):
        tab.choose_file("#import-file", file)
        shows(tab, "#notice-text", f"Imported {added} from {file.name}.")
    for fields, cause in {
        "version": (2, "It has format 2, which needs a newer tidegate."),
        "format": ("other", "It is not a file that this page exported."),
        "conversations": ([None], "Conversation 1 is damaged."),
    }.items():
        import_chat(tab, tmp_path, ["a"], **{fields: cause[0]})
        shows(tab, "#notice-text", f"Nothing was imported from chats.json. {cause[1]}")
    assert stored(tab) == [[question, "Kept é🌊."]]


def test_a_full_store_says_so_and_loses_nothing(server, browser, tmp_path):
    with browser.tab() as tab:
        tab.open(f"{server.url}/health")
        tab.call("Storage.overrideQuotaForOrigin", origin=server.url, quotaSize=400_000)
        tab.open(server.url)
        ask(tab, old := "A " + says(server, "Old."))
        eventually(lambda: stored(tab) == [[old, "Old."]])
        tab.run(FILL_STORAGE)
        tab.click(".new-chat")
        ask(tab, new := f"B {says(server, 'New.')} {random.Random(0).randbytes(6000).hex()}")
        shows(tab, "#unsaved-cause", "The browser's storage is full")
        assert tab.centre("#unsaved") and stored(tab) == [[old, "Old."]]
        tab.click("#chat-list li:last-child a")
        shows(tab, ".answer", "Old.")
        chats = json.loads(export(tab, tmp_path, "#unsaved .export").read_text())["conversations"]
        assert [[message["content"] for message in chat["messages"]] for chat in chats] == [
            [new, "New."],
            [old, "Old."],
        ]

        tab.call("Storage.overrideQuotaForOrigin", origin=server.url)
        tab.click("#chat-list li:last-child .delete")
        eventually(lambda: stored(tab) == [[new, "New."]] and not tab.texts("#unsaved"))


def test_the_settings_reach_the_request_and_outlast_a_reload(server, tab):
    tab.click("#open-settings")
    for name, value in {"system": "Be brief.", "temperature": "0", "top_k": "7", "max_tokens": "2"}.items():
        tab.fill(f"[name={name}]", value)
    tab.enter("[name=top_p]", "5")
    assert tab.texts("#settings"), "a value out of range closed the dialog"
    tab.enter("[name=top_p]", "0.5")
    tab.on("#thinking", "{ node.value = 'off'; node.dispatchEvent(new Event('input')); }")
    tab.reload()
    ask(tab, server.script("Far too many words."))
    sampling = server.last_request.sampling
    assert (sampling.temperature, sampling.top_k, sampling.top_p, server.last_request.max_tokens) == (0, 7, 0.5, 2)
    assert "<system>Be brief.</system>" in server.last_prompt and server.last_prompt.endswith("</think>")
    assert "cut off" in tab.texts(".reply .note")[0]


def test_a_paste_that_is_too_long_gets_its_count_in_view_and_is_kept(server, tab):
    paste = "\n".join(f"line {number} {random.Random(number).randbytes(30).hex()}" for number in range(600))
    tokens = server.post("/v1/messages/count_tokens", messages=[{"role": "user", "content": paste}]).json()
    tab.on("#message", f"void (node.value = {json.dumps(paste)})")
    tab.click("#send")
    assert f"{tokens['input_tokens']:,} tokens, and the context holds 20,000. Shorten" in notice(tab)
    eventually(lambda: draft(tab) == paste and stored(tab) == [] and not tab.texts("article, #chat-list a"))
    assert tab.centre("#notice") and tab.centre("#send")


def test_the_page_follows_a_server_that_wants_a_key_loads_and_goes_down(server, tab):
    loading = server.folder / "still-loading"
    loading.touch()
    with serving(server.folder, "--api-key", "sésame", ready=False) as locked:
        paths = ["/", "/static/chat.js", "/status", "/markdown", "/static/absent.js", "/static/%2e%2e/page.py"]
        assert [locked.http.get(path).status_code for path in paths] == [200, 200, 401, 401, 401, 401]
        tab.open(locked.url)
        tab.enter("#key", "wrong")
        eventually(lambda: tab.centre("#key-refused"))
        tab.press("Escape")
        tab.enter("#message", question := says(locked, "*Open.*", f"Cut{PAUSE}"))
        tab.enter("#key", "sésame")
        assert "API key is missing or wrong" in notice(tab)
        shows(tab, "#state", "Loading")
        tab.click("#send")
        shows(tab, "#notice-text", "The model is still loading. Try again when the status says Ready.")
        loading.unlink()
        shows(tab, "#state", "Ready")
        tab.click("#send")
        eventually(lambda: tab.texts(".answer em") == ["Open."] and not tab.texts("#stop"))
        tab.enter("#message", "More")
        shows(tab, ".answer", "Open.", "Cut")
    shows(tab, "#state, .reply:last-child .note", "Offline", "Broken off by an error")
    tab.enter("#message", "Anyone?")
    eventually(lambda: draft(tab) == "Anyone?")
    assert notice(tab).startswith("The server does not answer. Check")

    with serving(server.folder, "--port", str(urlsplit(locked.url).port)):
        shows(tab, "#state", "Ready")
        assert stored(tab) == [[question, "*Open.*", "More", "Cut"]]


def test_a_message_wakes_a_sleeping_model_or_is_kept(server, tab):
    assert server.post("/sleep").is_success
    shows(tab, "#state", "Asleep")
    assert tab.centre("#state-note") and "wakes it" in tab.texts("#state-note")[0]
    (server.folder / "gpu-taken").touch()
    tab.enter("#message", question := says(server, "Awake."))
    assert "cannot wake up: the GPU is taken" in notice(tab)
    eventually(lambda: draft(tab) == question)
    (server.folder / "gpu-taken").unlink()
    tab.click("#send")
    shows(tab, "#state, .answer", "Ready", "Awake.")


def test_the_panel_says_what_each_memory_holds_and_what_limits_the_speed(server, tab):
    def set_stats(**changes):
        gpu = {"gpus": 1, "vram_bytes": 24 * GIB, "non_expert_bytes": 4 * GIB, "expert_bytes": 16 * GIB}
        (server.folder / "stats.new").write_text(json.dumps(gpu | {"host_expert_bytes": 50 * GIB} | changes))
        (server.folder / "stats.new").replace(server.folder / "stats.json")
        tab.reload()

    set_stats(kv_bytes=GIB, host_kv_bytes=2 * GIB)
    shows(
        tab, ":is(#vram, #ram, #disk, #lookups) .total", "21.0 GiB of 24.0 GiB", "52.0 GiB", "Not used", "27% hit rate"
    )
    assert tab.texts("#vram li") == [
        "Attention and shared weights4.0 GiB",
        "Experts16.0 GiB",
        "Context (KV cache)1.0 GiB",
    ]
    assert tab.texts("#limit")[0].startswith("PCIe and RAM bandwidth: 73% of the experts")
    first, second, third = tab.on(
        "canvas", "[100, 400, 700].map((x) => [...node.getContext('2d').getImageData(x, 1, 1, 1).data])"
    )
    assert first == third != second
    for changes, limit in (
        ({"disk_expert_bytes": 7 * GIB}, "The disk: 7.0 GiB"),
        ({"expert_hits": 9999}, "The GPU itself"),
    ):
        set_stats(**changes)
        eventually(lambda limit=limit: tab.texts("#limit")[0].startswith(limit))
    (server.folder / "stats.json").unlink()

    tab.enter("#message", server.script(HANG))
    shows(tab, "#requests", "1 running, 0 queued")
    tokens = len(server.last_request.prompt)
    assert tab.texts("#limit, #context-total") == [
        f"Prompt processing: 0 of {tokens} tokens are done.",
        f"{tokens} of 20,000 tokens",
    ]


def test_everything_is_in_reach_on_a_phone_in_the_dark(server, tab):
    light = tab.on("body", "getComputedStyle(node).backgroundColor")
    tab.resize(360, 640, is_phone=True)
    tab.set_colour_scheme("dark")
    assert tab.on("body", "getComputedStyle(node).backgroundColor") != light
    wide = random.Random(0).randbytes(60).hex()
    tab.enter("#message", question := says(server, f"{wide}\n\n| {wide} |\n|---|\n\n```\n{wide}\n```\nDone."))
    assert draft(tab) == question + "\n"
    tab.click("#send")
    eventually(lambda: tab.texts(".answer > :last-child") == ["Done."] and tab.centre(".retry"))
    assert tab.run("[innerWidth, document.documentElement.scrollWidth, document.documentElement.scrollHeight]") == [
        360,
        360,
        640,
    ]
    assert tab.on("#scroller", "node.scrollWidth <= node.clientWidth") and not tab.texts("#chats, #panel")
    assert tab.on("#send", "node.offsetHeight") >= 40

    tab.click("header .for-panel")
    assert tab.centre("#limit")
    tab.click("#panel .for-panel")
    tab.click("header .new-chat")
    tab.click("[popovertarget=chats]")
    tab.click("#chat-list a")
    eventually(lambda: tab.texts(".question") and tab.centre("#message"))


def test_the_keyboard_reaches_every_control_and_each_has_a_name_and_a_focus_ring(server, tab):
    ask(tab, says(server, ANSWER))
    shows(tab, ".answer > p", "Done.")
    tab.press("Enter", shift=True)
    assert draft(tab) == "\n"
    tab.run("window.reached = new Set()")
    note_focus = (
        "getComputedStyle(document.activeElement).outlineStyle !== 'none' && !reached.add(document.activeElement)"
    )
    controls = "button, select, summary, a"
    for _ in range(len(tab.texts(controls)) + 8):
        tab.press("Tab")
        tab.run(note_focus)
    missed = f"[...document.querySelectorAll('{controls}')].filter((n) => n.checkVisibility() && !reached.has(n))"
    assert tab.run(f"{missed}.map((node) => node.outerHTML)") == []

    for opener in (".edit", "#open-settings"):
        tab.click(opener)
        nodes = [node for node in tab.call("Accessibility.getFullAXTree")["nodes"] if not node["ignored"]]
        roles = {"button", "link", "textbox", "combobox", "spinbutton"}
        names = [node["name"]["value"] for node in nodes if node["role"]["value"] in roles]
        assert len(names) > 10 and all(names)


def test_a_long_reply_in_a_long_chat_redraws_only_its_own_end(server, tab, tmp_path):
    long = "".join(f"## Part {number}\n\nText *{number**2}*.\n\n" for number in range(500)) + f"Almost{PAUSE} done."
    import_chat(tab, tmp_path, [says(server, long), *(f"**{number}**" for number in range(199))])
    tab.click("#chat-list a")
    eventually(lambda: len(tab.texts(".answer strong")) == 100)
    tab.run("""window.changes = 0;
        for (const old of document.querySelectorAll(".answer, .question"))
            new MutationObserver(() => changes++).observe(old, { subtree: true, childList: true, characterData: true });
    """)
    tab.enter("#message", "Go on")
    shows(tab, ".reply:last-child .answer > :last-child", "Almost")
    resume(server)
    shows(tab, ".reply:last-child .answer > :last-child", "Almost done.")
    eventually(lambda: tab.centre(".reply:last-child .retry"))
    assert int(tab.texts(".reply:last-child .note")[0].split()[0].replace(",", "")) > 8000
    assert tab.run("changes") == 0 and len(requests(tab, "/markdown")[-1]["postData"]) < 100
    (whole,) = server.post("/markdown", texts=[long.replace(PAUSE, "")]).json()["results"]
    assert tab.on(".reply:last-child .answer", "node.innerHTML") == "".join(whole["blocks"])
