// The switch between methods, and the tables: sorting them, and showing only their first rows until more are asked for.
const ROWS_AT_FIRST = 8;
const byId = id => document.getElementById(id);
const all = (selector, within = document) => [...within.querySelectorAll(selector)];
// This is "all", or a method's place as text.
let chosenMethod = "all";
const isChosen = method => method === undefined || chosenMethod === "all" || String(method) === chosenMethod;

function element(tag, className = "", text = "") {
  return Object.assign(document.createElement(tag), { className, textContent: text });
}

function showRows(box) {
  const rows = all("tbody tr", box), chosen = rows.filter(row => isChosen(row.dataset.method));
  // A check or a fallback that matters is never held back, and neither are just one or two rows.
  const isLong = chosen.length > ROWS_AT_FIRST + 2 && !box.closest("#checks, #fallbacks");
  const more = box.querySelector(".more"), isWhole = more.getAttribute("aria-expanded") === "true";
  const shown = new Set(isLong && !isWhole ? chosen.slice(0, ROWS_AT_FIRST) : chosen);
  rows.forEach(row => row.hidden = !shown.has(row));
  more.hidden = !isLong;
  more.textContent = isWhole ? `Show only the first ${ROWS_AT_FIRST}` : `Show all ${chosen.length} rows`;
  box.hidden = !chosen.length;
}

function sortBy(box, heading) {
  const rows = all("tbody tr", box), cellOf = row => row.cells[heading.cellIndex];
  const isNumeric = rows.some(row => cellOf(row).dataset.order !== undefined);
  const before = heading.getAttribute("aria-sort");
  const descends = before ? before === "ascending" : isNumeric;
  const order = row => Number(cellOf(row).dataset.order ?? -Number.MAX_VALUE);
  const text = row => cellOf(row).querySelector("div > span, div > button, div").textContent;
  const compare = isNumeric ? (a, b) => order(a) - order(b) : (a, b) => text(a).localeCompare(text(b), "en", { numeric: true });
  all("th", box).forEach(other => other.removeAttribute("aria-sort"));
  heading.setAttribute("aria-sort", descends ? "descending" : "ascending");
  box.querySelector("tbody").append(...rows.sort((a, b) => descends ? compare(b, a) : compare(a, b)));
  showRows(box);
}

for (const box of all(".table")) {
  const more = box.appendChild(element("button", "more"));
  more.setAttribute("aria-expanded", "false");
  more.onclick = () => {
    more.setAttribute("aria-expanded", more.getAttribute("aria-expanded") !== "true");
    showRows(box);
  };
  all("th", box).forEach(heading => heading.querySelector("button").onclick = () => sortBy(box, heading));
  showRows(box);
}

document.documentElement.className = "";

function chooseMethod(method) {
  chosenMethod = method;
  all("[data-method]").forEach(part => part.hidden = !isChosen(part.dataset.method));
  all("[data-only]").forEach(part => part.hidden = part.dataset.only !== method);
  all(".table").forEach(showRows);
  if (byId("harmless")) byId("harmless").hidden = all("#harmless summary span").every(line => line.hidden);
  document.dispatchEvent(new Event("methodchosen"));
}
