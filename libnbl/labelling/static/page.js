// The actions, the keys, and the traffic with the server. An answer is shown at once, and saved in its turn.

import { $, count, notify } from "./dom.js";
import { findClass } from "./finder.js";
import { Grid, isOpen, proposal } from "./grid.js";
import { CLASS_KEYS, showClasses, showStatus } from "./status.js";

const MS_BETWEEN_POLLS = 1500;
// A key that was meant for the last batch must not answer the next one unseen.
const MS_TO_SEE_A_BATCH = 300;
const MOST_UNDO_STEPS = 200;
const TILE_SIDES = [88, 108, 128, 160, 208, 280];

const grid = new Grid(confirm);
// Row numbers hold for one run of the server, and so does the path.
const undoSteps = JSON.parse(sessionStorage.getItem(location.pathname) ?? "[]");
let classes = [];
let status = null;
let turn = Promise.resolve();
let unsaved = 0;
let isLoading = false;
let shownAt = 0;

async function post(route, body = {}) {
  const request = { method: "POST", headers: { "Content-Type": "application/json" }, body: JSON.stringify(body) };
  const response = await fetch(route, request).catch(() => {
    throw new Error("nbl label has stopped. Start it again, and reload this page");
  });
  if (response.status === 403) throw new Error("nbl label was started again. Reload this page");
  const reply = await response.json().catch(() => ({ detail: "the server failed; see its terminal" }));
  if (!response.ok) throw new Error(reply.detail);
  return reply;
}

// Requests go one at a time, so that the server sees the actions in the order in which they were made.
function inTurn(work) {
  turn = turn.then(work).catch((error) => showProblem(`Labels cannot be saved just now: ${error.message}.`));
  return turn;
}

function showProblem(text) {
  Object.assign($("problem"), { textContent: text ?? "", hidden: !text });
}

async function sync(body = {}) {
  const reply = await post("sync", { ...body, rows: grid.questions.map(({ row }) => row) });
  if (reply.restored > (status?.restored ?? 0)) {
    const lost = count(reply.restored - (status?.restored ?? 0));
    notify(`An older copy of ${reply.table} was saved. The ${lost} answers that it lacked are back.`, true);
  }
  if (reply.stale.length) notify(`Answered elsewhere in the meantime, and left so: ${reply.stale.length}.`, true);
  status = reply;
  classes = reply.classes.map(([name]) => name);
  showProblem(reply.problem);
  showStatus(reply);
  showClasses(reply.classes, label, (name) => inTurn(() => sync({ remove_class: name })));
  // While later answers are on their way, the page knows better than this reply.
  if (unsaved === (body.changes ? 1 : 0)) {
    for (const question of grid.questions) question.answer = reply.answers[question.row] ?? question.answer;
    $("saved").textContent = `Saved in ${reply.table}`;
    grid.draw();
  }
}

async function loadBatchIfDone() {
  if (unsaved || grid.questions.some(isOpen)) return;
  isLoading = true;
  $("groups").classList.add("waiting");
  try {
    const { questions } = await post("batch");
    if (questions?.length) grid.show(questions);
    else if (questions) grid.showMessage(`Every image has been labelled or skipped. Next, run: ${status.command}`);
    else grid.showMessage(status.problem ? "" : "Reading the images. Labelling starts after the first few hundred.");
    if (questions?.length && !classes.length) notify("Press N to add the first class.", true);
    shownAt = performance.now();
  } finally {
    isLoading = false;
    $("groups").classList.remove("waiting");
  }
}

// Shows and saves changes, each of which is a row with its old and its new answer.
function apply(changes, onFailure) {
  const show = (side) => {
    for (const change of changes) {
      const question = grid.questions.find(({ row }) => row === change.row);
      if (question) question.answer = change[side];
    }
  };
  show("new");
  unsaved += 1;
  $("saved").textContent = "Saving…";
  rememberSteps();
  inTurn(async () => {
    try {
      await sync({ changes });
    } catch (error) {
      show("old");
      onFailure();
      rememberSteps();
      grid.draw();
      $("saved").textContent = "Not saved";
      return notify(`Not saved, and taken back: ${error.message}.`, true);
    } finally {
      unsaved -= 1;
    }
    await loadBatchIfDone();
  });
}

function rememberSteps() {
  undoSteps.splice(0, undoSteps.length - MOST_UNDO_STEPS);
  $("undo").disabled = !undoSteps.length;
  sessionStorage.setItem(location.pathname, JSON.stringify(undoSteps));
}

// Gives each question the label that `labelOf` returns. An empty label skips it, which leaves a suspect as it is.
// Returns whether the answer was taken.
function answer(questions, labelOf, summary) {
  if (!questions.length || isLoading || performance.now() < shownAt + MS_TO_SEE_A_BATCH) return false;
  const changes = questions.map((question) => {
    const name = labelOf(question) || (question.is_suspect ? question.answer.label : "");
    const state = question.is_suspect ? "checked" : name ? "labelled" : "skipped";
    return { row: question.row, old: question.answer, new: { label: name, status: state } };
  });
  const step = { changes, questions: grid.questions };
  undoSteps.push(step);
  apply(changes, () => undoSteps.includes(step) && undoSteps.splice(undoSteps.indexOf(step), 1));
  notify(`${summary}: ${questions.length} ${questions.length > 1 ? "images" : "image"}`);
  grid.advance();
  return true;
}

function label(name) {
  answer(grid.selected, () => name, name);
}

function confirm(questions) {
  answer(questions, proposal, "Confirmed");
}

function confirmInView() {
  if (!grid.confirmable.length) return grid.advance();
  confirm(grid.confirmable.filter((question) => !grid.isEnlarged || question === grid.focus));
}

function undo() {
  if (isLoading) return void inTurn(undo);
  const step = undoSteps.pop();
  if (!step) return;
  const isChanged = (question) => step.changes.some(({ row }) => row === question.row);
  const isSame = (one, other) => one.row === other.row && one.is_suspect === other.is_suspect;
  const changed = step.questions.filter(isChanged);
  if (!changed.every((one) => grid.questions.some((other) => isSame(one, other)))) grid.show(step.questions);
  const reversed = step.changes.map((change) => ({ row: change.row, old: change.new, new: change.old }));
  apply(reversed, () => undoSteps.push(step));
  grid.select(grid.questions.filter(isChanged).slice(0, 1));
  notify("Undone");
}

function chooseClass(isAdding) {
  findClass(classes, isAdding, (name, isNew, shouldLabel) => {
    if (shouldLabel && answer(grid.selected, () => name, name)) return;
    if (isNew) inTurn(() => sync({ add_class: name }).catch((error) => notify(error.message, true)));
  });
}

function resize(step) {
  const place = Math.min(Math.max(Number(localStorage.getItem("tile") ?? 2) + step, 0), TILE_SIDES.length - 1);
  localStorage.setItem("tile", place);
  document.documentElement.style.setProperty("--tile", `${TILE_SIDES[place]}px`);
  grid.select(grid.selected);
}

const skip = () => answer(grid.selected, () => "", "Skipped");
const enlarge = () => grid.enlarge(!grid.isEnlarged);
const add = () => chooseClass(true);
const find = () => chooseClass(false);
const help = () => $("guide").showModal();
const COMMANDS = new Map([
  ["enter", confirmInView],
  [" ", enlarge],
  ["escape", () => grid.enlarge(false)],
  ["s", skip],
  ["z", undo],
  ["n", add],
  ["/", find],
  ["?", help],
  ["+", () => resize(1)],
  ["=", () => resize(1)],
  ["-", () => resize(-1)],
]);

document.addEventListener("keydown", (event) => {
  const key = event.key.toLowerCase();
  const isButtonPress = event.target.matches("button") && (key === "enter" || key === " ");
  if (document.querySelector("dialog[open]") || isButtonPress || event.altKey) return;
  if ((event.ctrlKey || event.metaKey) && (key !== "z" || event.shiftKey)) return;
  const name = key.length === 1 ? classes[CLASS_KEYS.indexOf(key)] : undefined;
  if (key.startsWith("arrow")) grid.move(event.key, event.shiftKey);
  else if (!COMMANDS.has(key) && name === undefined) return;
  else if (!event.repeat) COMMANDS.has(key) ? COMMANDS.get(key)() : label(name);
  event.preventDefault();
});

// A click must not give a button the focus, or Enter would press it again.
document.addEventListener("mousedown", (event) => event.target.closest("button") && event.preventDefault());
addEventListener("beforeunload", (event) => unsaved && event.preventDefault());
Object.entries({ confirm: confirmInView, enlarge, large: enlarge, skip, undo, help, add, find }).forEach(
  ([id, action]) => ($(id).onclick = action),
);
$("guide").onclick = (event) => event.target === $("guide") && $("guide").close();

async function poll() {
  await inTurn(async () => {
    await sync();
    await loadBatchIfDone();
  });
  setTimeout(poll, grid.questions.length ? MS_BETWEEN_POLLS : MS_BETWEEN_POLLS / 3);
}

resize(0);
rememberSteps();
poll();
