// Opens the GPU and starts the page, or says why it cannot.

import { setUpChecks } from "./checks.js";
import { byId, showProblem } from "./dom.js";
import loadWasm, { Device } from "./fusestep_web.js";
import { runRace } from "./race.js";

const NO_WEBGPU =
  "This browser offers no WebGPU, which this page needs. Use a browser that has it turned on, " +
  "and open the page from localhost or over HTTPS.";

async function main() {
  if (!(await navigator.gpu?.requestAdapter())) {
    return showProblem(NO_WEBGPU);
  }
  await loadWasm();
  const device = await Device.open();
  const kind = device.isSoftware ? "Software adapter, on the CPU" : "Hardware GPU";
  byId("adapter").textContent = device.name ? `${kind}: ${device.name}` : kind;
  document.querySelector("main").hidden = false;
  setUpChecks();
  await runRace(device);
}

main().catch((error) => showProblem(`The page stopped: ${error.message}`));
