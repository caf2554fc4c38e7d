const CACHE = "millrace-models";

/**
 * The file at a URL, from the browser's cache if it is there. It lies on the disk, not in memory.
 * @param {URL} url
 * @param {(progress: import("./millrace.js").Progress) => void} onProgress
 * @param {AbortSignal} [signal]
 */
export async function download(url, onProgress, signal) {
  const cache = await caches.open(CACHE);
  if (!(await cache.match(url))) {
    const response = await fetch(url, { signal, cache: "no-store", referrerPolicy: "no-referrer" }).catch((cause) => {
      signal?.throwIfAborted();
      throw new Error(`cannot download ${url}: its server is out of reach, or does not allow other sites`, { cause });
    });
    if (!response.ok || !response.body)
      throw new Error(`cannot download ${url}: the server answered ${response.status}`);
    await cache.put(url, new Response(response.body.pipeThrough(counter(response, onProgress)))).catch((cause) => {
      signal?.throwIfAborted();
      const isFull = cause.name === "QuotaExceededError";
      throw new Error(isFull ? `the browser has no room to keep ${url}` : `the download of ${url} broke off`, {
        cause,
      });
    });
  }
  const blob = await /** @type {Response} */ (await cache.match(url)).blob();
  // Such as a page to sign in on, which must not stand for the model from now on.
  if ((await blob.slice(0, 4).text()) !== "GGUF") await cache.delete(url);
  return new File([blob], url.pathname.split("/").pop() || "model.gguf");
}

/**
 * @param {Response} response
 * @param {(progress: import("./millrace.js").Progress) => void} onProgress
 */
function counter(response, onProgress) {
  const total = Number(response.headers.get("Content-Length"));
  let done = 0;
  return new TransformStream({
    transform(chunk, output) {
      done += chunk.length;
      onProgress({ task: "downloading", done, total });
      output.enqueue(chunk);
    },
  });
}

export async function forgetDownloads() {
  await caches.delete(CACHE);
}
