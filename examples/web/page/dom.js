export const byId = (id) => document.getElementById(id);

export const fromTemplate = (id) => byId(id).content.firstElementChild.cloneNode(true);

export function showProblem(text) {
  byId("problem").textContent = text;
  byId("problem").hidden = false;
}
