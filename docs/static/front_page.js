// Looks in a pasted error for the field guide's phrases, which tools/front_page.py has listed.
(() => {
  const box = document.getElementById("paste");
  const answer = document.getElementById("answer");
  // A terminal's colours. A log may have lost their escape character, or spelled it out.
  const COLOUR = /(?:\x1b|\\(?:x1b|u001b|033|e)|\^\[)?\[[\d;]+m|\x1b\[[\d;?]*[a-z]/gi;
  // A line such as "RuntimeError: ...", behind any prefix from torchrun, pytest or a logger.
  const ERROR = /\w*(?:Error|Exception):/g;
  // Pasting adds or loses line breaks, and may change quotation marks.
  const letters = (text) => text.toLowerCase().replace(/[^a-z]/g, "");
  const SHORTEST_PART = letters("a second time").length;

  const messages = [...document.querySelectorAll("[data-phrases]")];
  const where = (test) =>
    messages.filter((message) => JSON.parse(message.dataset.phrases).map(letters).some(test));
  const within = (text) => {
    const all = letters(text);
    return where((phrase) => all.includes(phrase));
  };

  // Only the last error stopped the program. The rest of the text may be a warning, an error that
  // was handled or passed on, or a comment in the code.
  function read(text) {
    const last = [...text.matchAll(ERROR)].at(-1);
    const error = last ? text.slice(last.index + last[0].length).split("Warning:")[0] : text;
    const known = within(error);
    const elsewhere = within(text).filter((message) => !known.includes(message));
    const piece = letters(error);
    const partly = known.length || piece.length < SHORTEST_PART
      ? [] : where((phrase) => phrase.includes(piece));
    const quote = text.slice(last?.index).trim().split("\n")[0].slice(0, 200);
    return { known, elsewhere, partly, quote };
  }

  function show() {
    const text = box.value.replace(COLOUR, "");
    const { known, elsewhere, partly, quote } = read(text);
    const isUnknown = text.trim() && !known.length && !partly.length;
    const groups = { known, partly, elsewhere };
    answer.querySelector("#unknown").hidden = !isUnknown;
    answer.querySelector("#unknown code").textContent = quote;
    for (const [id, found] of Object.entries(groups)) {
      const group = answer.querySelector(`#${id}`);
      group.hidden = !found.length;
      const copies = found.map((message) => message.cloneNode(true));
      // Open the answer, or else the only candidate.
      const isOpen = id === "known" || (!known.length && partly.length + elsewhere.length === 1);
      for (const copy of copies) copy.open = isOpen;
      group.querySelector("div").replaceChildren(...copies);
    }
    // For a screen reader, which would otherwise read out the whole answer at each key.
    const verdicts = [...answer.querySelectorAll(":scope > :not([hidden]) > p:first-child")];
    document.getElementById("verdict").textContent = verdicts.map((p) => p.textContent).join(" ");
  }

  box.addEventListener("input", show);
  // Also after Back, when the browser has put the text in again.
  addEventListener("pageshow", show);
  // On a phone, the keyboard would hide the answer.
  box.addEventListener("paste", () => {
    if (matchMedia("(pointer: coarse)").matches) setTimeout(() => box.blur());
  });
  document.getElementById("paste-form").hidden = false;
})();
