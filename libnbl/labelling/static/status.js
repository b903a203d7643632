// The header and the list of classes.

import { $, count, element } from "./dom.js";

// N, S and Z are commands.
export const CLASS_KEYS = "1234567890abcdefghijklmopqrtuvwxy";

const percent = (share) => (100 * share).toFixed(share < 0.0995 ? 1 : 0);
const range = ({ low, high }) => `${percent(low)} to ${percent(high)} %`;

function show(id, headline, detail) {
  $(id).textContent = headline;
  $(`${id}-detail`).textContent = detail;
}

export function showStatus(status) {
  const { error, doubled, is_helping: isHelping, withheld, scored, labels } = status.standing;
  const extracted = status.images - status.images_to_extract;
  $("labelled").textContent = `${count(status.labelled)} labelled`;
  $("counts").textContent = [
    `of ${count(status.images)} images`,
    status.skipped && `${count(status.skipped)} skipped`,
    status.images_to_extract && `${count(extracted)} read so far`,
  ].filter(Boolean).join(", ");
  $("command").textContent = status.command;

  if (error) {
    const skipped = status.skipped_at_random ? `; the range allows for ${count(status.skipped_at_random)} skipped` : "";
    const source = `From ${count(scored)} random picks, at ${count(labels)} labels${skipped}`;
    show("error", `Error about ${percent(error.value)} % (${range(error)})`, source);
  } else if (status.random_needed) {
    show("error", "No error estimate yet", `It takes about ${4 * status.random_needed} more labels`);
  } else {
    const wait = status.is_estimating ? "Working it out…" : "It comes with the next batch, given two classes";
    show("error", "No error estimate yet", withheld ?? wait);
  }
  const verdict = { true: "More labels are still helping", false: "More labels now gain little" }[isHelping];
  const outlook = doubled && `Twice as many: about ${percent(doubled.value)} % (${range(doubled)})`;
  show("trend", error ? (verdict ?? "Too early to tell if more labels help") : "", outlook ?? "");
}

let shown = "";

export function showClasses(classes, onChoose, onRemove) {
  if (shown === (shown = JSON.stringify(classes))) return;
  const items = classes.map(([name, labels], place) => {
    const key = element("kbd", {}, (CLASS_KEYS[place] ?? "").toUpperCase());
    const button = element("button", { className: "class", title: name, onclick: () => onChoose(name) }, key);
    button.append(element("span", { className: "name" }, name));
    if (labels) button.append(element("span", { className: "count" }, count(labels)));
    const remove = element("button", { className: "remove", title: "Remove this unused class" }, "×");
    remove.onclick = () => onRemove(name);
    return element("li", {}, button, labels ? "" : remove);
  });
  $("classes").replaceChildren(...items);
}
