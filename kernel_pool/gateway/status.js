// All that comes from a session is set as text, never as markup.
const token = new URLSearchParams(location.search).get("token");
const byId = (id) => document.getElementById(id);
const rows = new Map();
let lastCell = 0;

function make(tag, className, ...children) {
  const element = Object.assign(document.createElement(tag), { className });
  element.append(...children);
  return element;
}

async function call(path, method = "GET") {
  const headers = token ? { Authorization: `token ${token}` } : {};
  const response = await fetch(path, { method, headers });
  if (!response.ok) throw new Error((await response.json()).message);
  return response.status === 204 ? null : response.json();
}

function duration(ms) {
  return ms < 1000 ? `${ms.toFixed(ms < 10 ? 1 : 0)} ms` : `${(ms / 1000).toFixed(1)} s`;
}

function showFigures(stats) {
  const total = Object.values(stats.cells).reduce((sum, count) => sum + count);
  const latency = ({ count, p50, p95 }) => count ? `${duration(p50)} / ${duration(p95)}` : "–";
  const figures = {
    "Sessions, busy": `${stats.sessions}, ${stats.live.filter((each) => each.busy).length}`,
    "Warm kernels": stats.warm,
    "Cells, failed": `${total}, ${total - stats.cells.ok}`,
    "Cell, median / p95": latency(stats.run_ms),
    "Start, median / p95": latency(stats.start_ms),
  };
  byId("figures").replaceChildren(
    ...Object.entries(figures).map(([name, value]) =>
      make("div", "", make("dt", "", name), make("dd", "", value))
    ),
  );
}

function* asTree(live, parent = null, indent = "") {
  const children = live.filter((each) => each.parent === parent);
  for (const session of children) {
    const last = session === children.at(-1);
    yield [session, parent ? indent + (last ? "└─ " : "├─ ") : ""];
    yield* asTree(live, session.id, parent ? indent + (last ? "   " : "│  ") : "");
  }
}

function newRow(id) {
  const button = (label, title, path, method) => {
    const made = Object.assign(make("button", label.toLowerCase(), label), { title });
    made.onclick = () => call(`api/sessions/${id}${path}`, method).then(refresh).catch(showState);
    return made;
  };
  const cells = ["name", "", "", "number", "number", "number", "number"].map((c) => make("td", c));
  const actions = make(
    "td",
    "number",
    button("Interrupt", "Interrupt its cell, and keep its state", "/interrupt", "POST"),
    button("Stop", "End the session, with its state and private files", "", "DELETE"),
  );
  const row = make("tr", "", ...cells, actions);
  row.dataset.session = id;
  return row;
}

// Rows are kept, so that a refresh does not take a button from under the pointer.
function showSessions(live) {
  for (const [id, row] of rows) {
    if (!live.some((each) => each.id === id)) rows.delete(id) && row.remove();
  }
  [...asTree(live)].forEach(([session, branch], place) => {
    const row = rows.get(session.id) ?? newRow(session.id);
    rows.set(session.id, row);
    const texts = [
      branch + (session.name ?? session.id),
      session.language,
      (session.busy ? "busy" : "idle") + (session.pinned ? ", pinned" : ""),
      session.cells,
      duration(session.cpu_ms),
      `${session.memory_mb.toFixed(0)} MB`,
      session.processes,
    ];
    texts.map(String).forEach((text, index) => {
      if (row.cells[index].textContent !== text) row.cells[index].textContent = text;
    });
    row.cells[2].className = session.busy ? "busy" : "quiet";
    row.querySelector(".interrupt").disabled = !session.busy;
    const body = byId("sessions");
    if (body.rows[place] !== row) body.insertBefore(row, body.rows[place] ?? null);
  });
  byId("no-sessions").hidden = live.length > 0;
}

function showCells(cells) {
  for (const cell of cells.filter((each) => each.number > lastCell)) {
    lastCell = cell.number;
    const time = new Date(cell.time * 1000).toLocaleTimeString();
    const about = ` ${cell.name ?? cell.session} · ${cell.language} · ${duration(cell.wall_ms)} · ${time}`;
    const status = make("b", cell.status === "ok" ? "good" : "bad", cell.status);
    const card = make("article", "", make("p", "quiet", status, about), make("pre", "code", cell.code));
    if (cell.text) card.append(make("pre", "", cell.text));
    for (const { mime, data } of cell.images) {
      card.append(Object.assign(new Image(), { alt: "an output", src: `data:${mime};base64,${data}` }));
    }
    if (cell.message) card.append(make("p", "bad", cell.message));
    byId("cells").prepend(card);
  }
  [...byId("cells").children].slice(50).forEach((old) => old.remove());
  byId("no-cells").hidden = lastCell > 0;
}

function showState(error) {
  byId("state").textContent = error ? `No answer: ${error.message}` : "live";
  byId("state").className = error ? "bad" : "good";
}

async function refresh() {
  const [stats, cells] = await Promise.all([call("api/stats"), call(`api/recent?after=${lastCell}`)]);
  showFigures(stats);
  showSessions(stats.live);
  showCells(cells);
  showState();
}

byId("docs").href = `docs${location.search}`;
while (true) {
  await refresh().catch(showState);
  await new Promise((resume) => setTimeout(resume, 1000));
}
