/** A worker that runs the engine, and the calls that are under way in it. */
export class Connection {
  #worker = new Worker(new URL("worker.js", import.meta.url), { type: "module" });
  /** @type {Map<number, ReadableStreamDefaultController>} */
  #calls = new Map();
  #lastId = 0;
  #closedSince = "";

  constructor() {
    this.#worker.onerror = (event) => this.close(event.message || "the worker could not be loaded");
    this.#worker.onmessage = ({ data: { id, news, error, fatal } }) => {
      if (fatal) return this.close(fatal);
      const call = this.#calls.get(id);
      if (news) return call?.enqueue(news);
      this.#calls.delete(id);
      // An error of the stream would drop the news that have not been read.
      if (error) call?.enqueue(new Error(error));
      call?.close();
    };
  }

  /**
   * What the engine reports of one call.
   * @param {string} name
   * @param {object} request
   * @param {AbortSignal} [signal]
   */
  async *call(name, request, signal) {
    signal?.throwIfAborted();
    if (this.#closedSince) throw new Error(this.#closedSince);
    const id = ++this.#lastId;
    const reader = new ReadableStream({ start: (call) => void this.#calls.set(id, call) }).getReader();
    const stop = () => this.#calls.delete(id) && this.#worker.postMessage({ id });
    const abort = () => {
      this.#calls.get(id)?.error(signal?.reason);
      stop();
    };
    signal?.addEventListener("abort", abort);
    try {
      this.#worker.postMessage({ id, name, request });
      for (let next = await reader.read(); !next.done; next = await reader.read()) {
        if (next.value instanceof Error) throw next.value;
        yield next.value;
      }
    } finally {
      signal?.removeEventListener("abort", abort);
      stop();
    }
  }

  /** @param {string} reason */
  close(reason) {
    this.#closedSince ||= reason;
    this.#worker.terminate();
    for (const call of this.#calls.values()) call.error(new Error(reason));
    this.#calls.clear();
  }
}
