// Runs models on onnxruntime-web for web.py, which documents the message format.
"use strict";
const fs = require("node:fs");

// Redirect the engine's logs to stderr, because stdout carries the responses.
console.log = console.info = console.debug = console.error;

const ARRAY_TYPES = {
  float16: Uint16Array, float32: Float32Array, float64: Float64Array, bool: Uint8Array,
  int8: Int8Array, int16: Int16Array, int32: Int32Array, int64: BigInt64Array,
  uint8: Uint8Array, uint16: Uint16Array, uint32: Uint32Array, uint64: BigUint64Array,
};

function readBytes(size) {
  const bytes = new Uint8Array(size);
  for (let offset = 0; offset < size; ) {
    const byteCount = fs.readSync(0, bytes, offset, size - offset);
    if (byteCount === 0) process.exit();
    offset += byteCount;
  }
  return bytes;
}

function receiveRequest() {
  let line = "";
  while (!line.endsWith("\n")) line += String.fromCharCode(readBytes(1)[0]);
  const request = JSON.parse(line);
  return [request, request.sizes.map(readBytes)];
}

function sendResponse(response, blobs = []) {
  const header = JSON.stringify({ ...response, sizes: blobs.map((blob) => blob.length) });
  for (const bytes of [Buffer.from(`${header}\n`), ...blobs]) {
    for (let offset = 0; offset < bytes.length; ) offset += fs.writeSync(1, bytes, offset);
  }
}

async function runSession(ort, session, inputs, blobs) {
  const feeds = Object.fromEntries(inputs.map(([name, type, shape], index) =>
    [name, new ort.Tensor(type, new ARRAY_TYPES[type](blobs[index].buffer), shape)]));
  const outputsByName = await session.run(feeds);
  const outputs = session.outputNames.map((name) => outputsByName[name]);
  sendResponse(
    { outputs: outputs.map(({ type, dims }) => [type, dims]) },
    outputs.map(({ data }) => new Uint8Array(data.buffer, data.byteOffset, data.byteLength)),
  );
}

async function serveRequests(ort) {
  ort.env.wasm.numThreads = 1; // There is already one worker per core.
  sendResponse({ version: ort.env.versions.web });
  let session = null;
  for (;;) {
    const [request, blobs] = receiveRequest();
    try {
      if (!request.load) {
        await runSession(ort, session, request.inputs, blobs);
        continue;
      }
      await session?.release();
      session = null;
      session = await ort.InferenceSession.create(blobs[0], { logSeverityLevel: 4 });
      sendResponse({});
    } catch (error) {
      const key = error instanceof WebAssembly.RuntimeError ? "trap" : "error";
      sendResponse({ [key]: String(error?.message ?? error) });
    }
  }
}

try {
  serveRequests(require("onnxruntime-web"));
} catch (error) {
  sendResponse({ error: `node cannot load onnxruntime-web: ${error.message.split("\n")[0]}` });
}
