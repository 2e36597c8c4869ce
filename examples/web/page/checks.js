// The two buttons that test the visitor's GPU.

import { byId } from "./dom.js";
import { Conformance, Device, Trial, methods } from "./fusestep_web.js";

const ON_SOFTWARE = "on a software adapter, which says little about a GPU";

async function runTrial(device, say) {
  const [method, length] = [byId("trial-method").value, Number(byId("trial-length").value)];
  const what = `${method} on ${length.toLocaleString("en")} parameters`;
  say(`Running ${what}…`);
  const { error, milliseconds, bytes } = await Trial.run(device, method, length);
  const time = `${milliseconds.toFixed(3)} ms (${(bytes / milliseconds / 1e6).toFixed(1)} GB/s)`;
  return [
    `${what} matches the f64 reference, with an error of ${error.toExponential(1)}.`,
    `A step takes ${time} ${device.isSoftware ? ON_SOFTWARE : "on this GPU"}.`,
  ].join("\n");
}

async function runConformance(device, say) {
  const suite = Conformance.all();
  const filter = byId("conformance-filter").value.trim();
  const cases = suite
    .names()
    .map((name, index) => ({ name, check: () => suite.check(device, index) }))
    .concat({ name: "Minimize", check: () => Conformance.checkMinimize(device) })
    .filter(({ name }) => name.toLowerCase().includes(filter.toLowerCase()));
  if (cases.length === 0) {
    throw new Error(`No case has "${filter}" in its name.`);
  }
  const failures = [];
  for (const [index, { name, check }] of cases.entries()) {
    say(`${index + 1} of ${cases.length}: ${name}`);
    await check().catch((error) => failures.push(error.message));
  }
  const summary = `${cases.length - failures.length} of ${cases.length} cases pass.`;
  if (failures.length > 0) {
    throw new Error([summary, ...failures].join("\n"));
  }
  return summary;
}

// Each run has a device of its own, so that closing it frees the run's memory at once.
function connect(id, run) {
  const [button, output] = [byId(id), byId(`${id}-result`)];
  const show = (state, text) => {
    output.dataset.state = state;
    output.textContent = text;
  };
  button.onclick = async () => {
    button.disabled = true;
    show("running", "Starting…");
    let device;
    try {
      device = await Device.open();
      show("passed", await run(device, (text) => show("running", text)));
    } catch (error) {
      show("failed", error.message);
    } finally {
      button.disabled = false;
      device?.close();
    }
  };
}

export function setUpChecks() {
  byId("trial-method").append(...methods().map((name) => new Option(name)));
  byId("trial-method").value = "AdamW";
  connect("trial", runTrial);
  connect("conformance", runConformance);
}
