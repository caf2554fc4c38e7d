// The functions of millrace.d.ts.
/** @import * as Api from "./millrace.js" */

import { Connection } from "./connection.js";
import { download } from "./downloads.js";

export { forgetDownloads } from "./downloads.js";

/** A module that only declares a memory with addresses of 64 bits. */
const MEMORY64 = new Uint8Array([0, 97, 115, 109, 1, 0, 0, 0, 5, 3, 1, 4, 0]);

/** @type {typeof Api.whyUnsupported} */
export async function whyUnsupported() {
  if (!isSecureContext) return "WebGPU works only on pages that come over HTTPS or from localhost.";
  const { gpu } = /** @type {{gpu?: {requestAdapter(): Promise<unknown>}}} */ (navigator);
  if (!gpu) return "This browser has no WebGPU, which Millrace needs.";
  if (!(await gpu.requestAdapter())) return "This browser has no WebGPU for this computer's GPU, which Millrace needs.";
  if (!("Suspending" in WebAssembly) || !WebAssembly.validate(MEMORY64)) {
    return "This browser lacks WebAssembly's promise integration or its 64-bit memory, which Millrace needs.";
  }
  return null;
}

async function connect() {
  const reason = await whyUnsupported();
  if (reason) throw new Error(reason);
  return new Connection();
}

/** @type {typeof Api.load} */
export async function load(source, { onProgress = () => {}, signal, ...settings } = {}) {
  const connection = await connect();
  try {
    const files = [];
    for (const part of [source].flat()) {
      files.push(part instanceof File ? part : await download(new URL(part, location.href), onProgress, signal));
    }
    let info;
    for await (const news of connection.call("load", { ...settings, files }, signal)) {
      if ("task" in news) onProgress(news);
      else info = news;
    }
    return {
      ...info,
      chat: (messages, { signal, ...options } = {}) => connection.call("generate", { ...options, messages }, signal),
      complete: (prompt, { signal, ...options } = {}) => connection.call("generate", { ...options, prompt }, signal),
      embed: (texts) => Array.fromAsync(connection.call("embed", { texts })),
      close: () => connection.close("the model was closed"),
    };
  } catch (error) {
    connection.close("the load failed");
    throw error;
  }
}

/** @type {typeof Api.check} */
export async function* check(filter = "") {
  const connection = await connect();
  try {
    yield* connection.call("check", { filter });
  } finally {
    connection.close("the check is over");
  }
}
