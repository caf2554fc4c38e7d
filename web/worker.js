// Passes calls to the engine. A message with no name stops the call with its id.
import createEngine from "./engine.js";

/** @param {unknown} cause */
const giveUp = (cause) => postMessage({ fatal: `the engine failed: ${cause}` });
const starting = createEngine({ onAbort: giveUp, printErr: console.warn });
starting.catch(giveUp);

/** @type {Map<number, {stopped?: boolean}>} */
const requests = new Map();

self.onmessage = async ({ data: { id, name, request } }) => {
  const engine = await starting;
  if (!name) return Object.assign(requests.get(id) ?? {}, { stopped: true });
  if (request.files) {
    engine.FS.mkdir("/models");
    engine.FS.mount(engine.WORKERFS, { files: request.files }, "/models");
    engine.FS.chdir("/models");
    request.path = request.files[0].name;
  }
  requests.set(id, request);
  engine.start(
    name,
    request,
    (news) => postMessage({ id, news }),
    (error) => {
      requests.delete(id);
      postMessage({ id, error });
    },
  );
};
