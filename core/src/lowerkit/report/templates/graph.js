// The graph: a tree with a row for each op or module, and an arc from each row to those that read it.
// A node of the tree has the places of the `ops` under it. It is a module if it has `children`, and else an op.
const TREE_ROWS_AT_FIRST = 18;
const ops = graph.ops.map(op => ({ module: "", source: "", flops: 0, bytes: 0, reads: [], operands: [], ...op }));
const readers = ops.map(() => []), methodFlops = graph.methods.map(() => 0);
const root = { children: [], ops: [], isOpen: true }, groups = [], leaves = [];
// These are the nodes that have a row, in order, and the one that Tab stops at.
let shown = [], focused = null;
// These are the places of the ops that the search has found, and that of the current one in this list.
let matches = [], current = 0;

ops.forEach((op, index) => {
  op.reads.forEach(source => readers[source].push(index));
  methodFlops[op.method] += op.flops;
  let parent = root;
  // The ops of one source line count as a module too.
  for (const name of [graph.methods[op.method], ...op.module.split(".").filter(Boolean), `(${op.source || "no source"})`]) {
    let last = parent.children.at(-1);
    if (!last?.children || last.name !== name) {
      parent.children.push(last = { name, parent, children: [], ops: [], isOpen: false });
      groups.push(last);
    }
    (parent = last).ops.push(index);
  }
  parent.children.push(leaves[index] = { parent, ops: [index], isOpen: false });
});

// A module that holds just one thing shares that thing's row.
function listRows(parent, depth = 0, rows = []) {
  for (let node of parent.children) {
    if (!isChosen(ops[node.ops[0]].method)) continue;
    const names = [];
    for (; node.children?.length === 1; node = node.children[0]) names.push(node.name);
    node.label = [...names, node.name].filter(Boolean).join(".").replace(".(", " (");
    Object.assign(node, { depth, above: parent });
    rows.push(node);
    if (node.children && node.isOpen) listRows(node, depth + 1, rows);
  }
  return rows;
}

const sum = (node, key) => node.ops.reduce((total, index) => total + ops[index][key], 0);
const inBytes = count => count >= 1e6 ? `${(count / 1e6).toFixed(1)} MB` : count >= 1e3 ? `${(count / 1e3).toFixed(1)} kB` : `${count} B`;
const inPercent = share => share < 0.001 ? "<0.1%" : share > 0.999 && share < 1 ? ">99.9%" : `${(100 * share).toFixed(1)}%`;

function tally(node, key, weigh = () => 1) {
  const counts = new Map();
  for (const op of node.ops.map(index => ops[index])) counts.set(op[key], (counts.get(op[key]) ?? 0) + weigh(op));
  return counts;
}

// An op shows its own precision, and a module those in which it does a tenth of its arithmetic or more.
function describePrecision(node) {
  const total = sum(node, "flops"), counts = [...tally(node, "precision", op => op.flops)].sort((a, b) => b[1] - a[1]);
  return counts.filter(([name, flops]) => name && flops >= total / 10).map(([name]) => name).join(", ");
}

function makeRow(node) {
  const first = ops[node.ops[0]], backends = tally(node, "backend"), flops = sum(node, "flops"), bytes = sum(node, "bytes");
  const row = element("div", `row ${node.children ? "group" : "op"}`), name = element("span", "name"), mix = element("span", "mix");
  for (const [backend, count] of backends) {
    Object.assign(mix.appendChild(element("i")).style, { background: graph.colours[backend], flex: count });
  }
  const [[main], ...others] = [...backends].sort((a, b) => b[1] - a[1]);
  const where = others.length ? others.map(([backend, count]) => `${count} on ${backend}`).join(", ") : main;
  const note = node.children ? `${node.ops.length} ops, ${where}` : [first.partOf && `part of ${first.partOf}`, node.label, where].filter(Boolean).join(", ");
  node.count = element("span", "note");
  name.append(mix, element("span", "title", node.children ? node.label : first.name), " ", element("span", "note", note), node.count);
  row.append(
    name,
    element("span", "result", ops[node.ops.at(-1)].results),
    element("span", "precision", describePrecision(node)),
    element("span", "work", flops ? inPercent(flops / methodFlops[first.method]) : ""),
    element("span", "", bytes ? inBytes(bytes) : ""),
  );
  row.setAttribute("role", "treeitem");
  row.setAttribute("aria-level", node.depth + 1);
  row.style.setProperty("--depth", node.depth);
  row.addEventListener("click", event => event.target.closest(".facts") || toggle(node));
  row.addEventListener("keydown", event => event.target === row && move(node, event));
  return row;
}

function makeFacts(index) {
  const op = ops[index], list = element("dl", "facts");
  const link = other => {
    const button = element("button", "link", `${ops[other].name} in ${ops[other].module || "the model"} ${ops[other].results ?? ""}`);
    button.onclick = () => jump(button, () => reveal(other));
    return button;
  };
  const entries = {
    Op: [op.op + (op.partOf ? `, a part of ${op.partOf}` : "")],
    Module: [`${op.module || "the model"}${op.source && ` at ${op.source}`}`],
    "Runs on": [op.backend + (op.partition === null ? "" : `, in partition ${op.partition}`), op.why],
    Arithmetic: [`${op.flops.toLocaleString("en")} operations`],
    Measured: [op.time],
    Reads: [...op.reads.map(link), ...op.operands],
    "Is read by": readers[index].map(link),
  };
  for (const [label, values] of Object.entries(entries)) {
    const parts = values.filter(Boolean).map(value => typeof value === "string" ? element("span", "", value) : value);
    if (!parts.length) continue;
    const pair = list.appendChild(element("div"));
    pair.append(element("dt", "", label));
    pair.appendChild(element("dd")).append(...parts);
  }
  return list;
}

// A row is made once and then kept, so that the keyboard and a screen reader keep their place in it.
function draw() {
  const tree = byId("rows"), before = shown, found = new Set(matches);
  shown = listRows(root);
  const staying = new Set(shown);
  while (focused && !staying.has(focused)) focused = focused.above;
  focused ??= shown[0];
  before.forEach(node => staying.has(node) || node.row.remove());
  let following = null;
  for (const node of shown.toReversed()) {
    const row = node.row ??= makeRow(node), count = node.ops.filter(index => found.has(index)).length;
    if (!row.isConnected) tree.insertBefore(row, following);
    following = row;
    row.tabIndex = node === focused ? 0 : -1;
    row.setAttribute("aria-expanded", node.isOpen);
    row.classList.toggle("match", count > 0 && !(node.children && node.isOpen));
    node.count.textContent = count && node.children && !node.isOpen ? `, ${count} found` : "";
    if (node === leaves[matches[current]]) row.setAttribute("aria-current", "true");
    else row.removeAttribute("aria-current");
    if (!node.children && node.isOpen) row.append(node.facts ??= makeFacts(node.ops[0]));
    else node.facts?.remove();
  }
  drawArcs();
}

function drawArcs() {
  const svg = byId("canvas").firstElementChild, gutter = svg.clientWidth, rowOf = [], arcs = new Set(), paths = ["", ""];
  const heights = shown.map(node => node.row.offsetTop + 12);
  shown.forEach((node, row) => node.ops.forEach(index => rowOf[index] = row));
  rowOf.forEach((to, index) => ops[index].reads.forEach(source => arcs.add(rowOf[source] * shown.length + to)));
  for (const arc of arcs) {
    const from = Math.floor(arc / shown.length), to = arc % shown.length;
    const reach = gutter * Math.max(0.8 - 0.15 * Math.log2(Math.abs(to - from)), -0.3);
    const isLit = [from, to].some(row => shown[row] === focused);
    if (from !== to) paths[+isLit] += `M${gutter} ${heights[from]}C${reach} ${heights[from]} ${reach} ${heights[to]} ${gutter} ${heights[to]}`;
  }
  svg.replaceChildren(...paths.map((steps, isLit) => {
    const path = document.createElementNS(svg.namespaceURI, "path");
    path.setAttribute("d", steps);
    path.classList.toggle("lit", Boolean(isLit));
    return path;
  }));
}

function focusOn(node) {
  focused = node;
  draw();
  focused.row.focus();
}

function toggle(node) {
  node.isOpen = !node.isOpen;
  focusOn(node);
}

function move(node, event) {
  const place = shown.indexOf(node), goTo = other => other?.row && focusOn(other);
  const action = {
    ArrowDown: () => goTo(shown[place + 1]),
    ArrowUp: () => goTo(shown[place - 1]),
    ArrowRight: () => node.isOpen ? node.children && goTo(shown[place + 1]) : toggle(node),
    ArrowLeft: () => node.isOpen ? toggle(node) : goTo(node.above),
    Home: () => goTo(shown[0]),
    End: () => goTo(shown.at(-1)),
    Enter: () => toggle(node),
    " ": () => toggle(node),
  }[event.key];
  if (!action || event.altKey || event.ctrlKey || event.metaKey) return;
  event.preventDefault();
  action();
}

function openAround(index) {
  for (let group = leaves[index].parent; group; group = group.parent) group.isOpen = true;
}

function reveal(index) {
  openAround(index);
  leaves[index].isOpen = true;
  focusOn(leaves[index]);
}

function search() {
  const text = byId("search").value.trim().toLowerCase();
  const has = op => [op.op, op.partOf, op.module, op.source, op.backend, op.precision].some(one => one?.toLowerCase().includes(text));
  matches = text ? [...ops.keys()].filter(index => isChosen(ops[index].method) && has(ops[index])) : [];
  showMatch(0);
}

function showMatch(place) {
  current = (place + matches.length) % (matches.length || 1);
  const isSearching = byId("search").value.trim();
  byId("found").textContent = matches.length ? `${current + 1} of ${matches.length}` : isSearching && "No match";
  if (matches.length) {
    openAround(matches[current]);
    focused = leaves[matches[current]];
  }
  draw();
  if (matches.length && document.activeElement.closest("#tools")) focused.row.scrollIntoView({ block: "nearest" });
}

// While the user types, each letter would otherwise leave the modules around its first match open.
let openBeforeSearch = null;
byId("search").oninput = () => {
  openBeforeSearch ??= groups.map(group => group.isOpen);
  groups.forEach((group, place) => group.isOpen = openBeforeSearch[place]);
  search();
};
byId("search").onblur = () => openBeforeSearch = null;
byId("search").onkeydown = event => {
  if (event.key === "Enter") showMatch(current + (event.shiftKey ? -1 : 1));
};
byId("next").onclick = () => showMatch(current + 1);
byId("previous").onclick = () => showMatch(current - 1);
for (const [id, isOpen] of [["open", true], ["close", false]]) {
  byId(id).onclick = () => {
    groups.forEach(group => group.isOpen = isOpen);
    draw();
  };
}
all("[data-op]").forEach(link => link.onclick = () => jump(link, () => reveal(Number(link.dataset.op))));
document.addEventListener("methodchosen", search);
addEventListener("resize", drawArcs);

// At first, open the largest modules for as long as the rows fit.
for (let rows; (rows = listRows(root)).length < TREE_ROWS_AT_FIRST;) {
  const closed = rows.filter(node => node.children && !node.isOpen && !node.name.startsWith("("));
  const [largest] = closed.sort((a, b) => b.ops.length - a.ops.length);
  if (!largest) break;
  largest.isOpen = true;
}
draw();
