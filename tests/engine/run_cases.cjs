// Runs each case's folder with the onnxruntime-web on NODE_PATH, in WebAssembly, and writes its outputs.

const fs = require("node:fs");
const ort = require("onnxruntime-web");

async function run(folder) {
  const model = fs.readFileSync(`${folder}/model.onnx`);
  const session = await ort.InferenceSession.create(model, { executionProviders: ["wasm"] });
  const outputs = [];
  for (const feed of JSON.parse(fs.readFileSync(`${folder}/feeds.json`))) {
    const tensors = Object.entries(feed).map(([name, parts]) => [name, new ort.Tensor(...parts)]);
    const results = await session.run(Object.fromEntries(tensors));
    outputs.push(...session.outputNames.map((name) => Float32Array.from(results[name].data, Number)));
  }
  await session.release();
  fs.writeFileSync(`${folder}/outputs.bin`, Buffer.concat(outputs.map((each) => Buffer.from(each.buffer))));
}

(async () => {
  ort.env.wasm.numThreads = 1;
  for (const folder of process.argv.slice(2)) await run(folder).catch(console.error);
})();
