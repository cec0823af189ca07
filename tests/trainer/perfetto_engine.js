// Runs Perfetto's trace processor, built for a web worker, under Node: node perfetto_engine.js FOLDER.
// Standard input holds its RPC requests, and standard output gets the replies.
const fs = require("fs");
const path = require("path");
const vm = require("vm");

const read = (name) => fs.readFileSync(path.join(process.argv[2], path.basename(name)));
const worker = vm.createContext({
  WorkerGlobalScope: {},
  location: { href: "file:///" },
  console: { log: console.error, warn: console.error, error: console.error },
  XMLHttpRequest: class {
    open(_, name) { this.response = new Uint8Array(read(name)).buffer; }
    send() {}
  },
  ...{ URL, TextDecoder, TextEncoder, performance, setTimeout, clearTimeout, crypto },
});
vm.runInContext("globalThis.self = globalThis", worker);
vm.runInContext(read("engine_bundle.js").toString(), worker);

const port = { postMessage: (reply) => process.stdout.write(Buffer.from(reply)) };
const requests = vm.runInContext("Uint8Array", worker).from(fs.readFileSync(0));
worker.onmessage({ data: port });
setTimeout(() => port.onmessage({ data: requests })); // The engine finishes starting in a promise.
