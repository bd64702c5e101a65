// Search, sorting and highlighting. Text only ever goes into the page as text nodes.
"use strict";

function search(box) {
  const words = box.value.toLowerCase().split(/\s+/);
  for (const section of document.querySelectorAll("section")) {
    const rows = [...section.querySelectorAll("tbody tr")];
    for (const row of rows) {
      const text = `${section.firstElementChild.textContent} ${row.textContent}`.toLowerCase();
      row.hidden = !words.every((word) => text.includes(word));
    }
    section.hidden = rows.every((row) => row.hidden);
  }
  document.getElementById("nothing").hidden = !!document.querySelector("section:not([hidden])");
}

function sort(table, heading) {
  const sign = heading.getAttribute("aria-sort") === "ascending" ? -1 : 1;
  for (const other of heading.parentNode.cells) other.removeAttribute("aria-sort");
  heading.setAttribute("aria-sort", sign > 0 ? "ascending" : "descending");
  const names = new Intl.Collator(undefined, { numeric: true });
  const compare = heading.classList.contains("number") ? (a, b) => a - b : names.compare;
  const value = (row) => {
    const cell = row.cells[heading.cellIndex];
    return cell.dataset.value ?? cell.textContent.trim();
  };
  const rows = [...table.tBodies[0].rows].map((row) => [value(row), row]);
  // A cell with no value comes last either way.
  rows.sort(([a], [b]) => (a === "") - (b === "") || sign * compare(a, b));
  for (const [, row] of rows) table.tBodies[0].append(row);
}

// It is done here since Pygments would take many minutes over a large board.
const words = (text) => `\\b(?:${text.replaceAll(" ", "|")})\\b`;
const LITERAL = /(?<literal>\b\d[\w.]*)/.source;
const QUOTED = /"(?:\\.|[^"\\\n])*"|'(?:\\.|[^'\\\n])*'/.source;
const LANGUAGES = {
  python: `(?<comment>#.*)|(?<long>"""[^]*?"""|'''[^]*?''')|(?<string>${QUOTED})|${LITERAL}|` +
    `(?<keyword>${words("and as assert break class continue def del elif else except False " +
      "finally for from global if import in is lambda None not or pass raise return True try " +
      "while with yield")})`,
  c: `(?<comment>//.*|/\\*[^]*?\\*/)|(?<string>${QUOTED})|${LITERAL}|` +
    `(?<keyword>#\\w+|${words("__\\w+__ auto bool break case char const constexpr continue do " +
      "double else enum extern float for if inline int long return short sizeof static struct " +
      "switch template typedef typename unsigned using void while")})`,
};
const LOOKS_LIKE_C = /#include|#define|__global__|;\n/;

function highlight(parent, text, language) {
  let end = 0;
  for (const match of text.matchAll(new RegExp(LANGUAGES[language], "g"))) {
    const kind = Object.keys(match.groups).find((name) => match.groups[name] !== undefined);
    const span = document.createElement("span");
    if (kind === "long" && LOOKS_LIKE_C.test(match[0])) {
      span.append(match[0].slice(0, 3));
      highlight(span, match[0].slice(3, -3), "c");
      span.append(match[0].slice(-3));
    } else {
      span.className = kind === "long" ? "string" : kind;
      span.textContent = match[0];
    }
    parent.append(text.slice(end, match.index), span);
    end = match.index + match[0].length;
  }
  parent.append(text.slice(end));
}

document.querySelector("input[type=search]")?.addEventListener("input", (e) => search(e.target));
for (const table of document.querySelectorAll("table.sortable")) {
  for (const heading of table.tHead.rows[0].cells) {
    const button = document.createElement("button");
    button.append(...heading.childNodes);
    heading.append(button);
    heading.addEventListener("click", () => sort(table, heading));
  }
}
for (const code of document.querySelectorAll("code[data-language]")) {
  const text = code.textContent;
  code.replaceChildren();
  highlight(code, text, code.dataset.language);
}
