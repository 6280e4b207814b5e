// Runs a bundle that kernelpy exported. It replays the dispatches of the manifest, and computes nothing itself.

const VERSION = 1;
const ALIGNMENT = 256; // of each dispatch's arguments in a uniform buffer
const HEADER_WORDS = 4;
// Where things are in the log, in words.
const HAS_FAULT = 0, PRINTED = 2, FAULT = 4, LINES = 256, LINE_WORDS = 1 << 20;

// Narrow floats are held as their bits.
const ARRAYS = {
  bool: Uint8Array, u8: Uint8Array, i8: Int8Array, u16: Uint16Array, i16: Int16Array,
  f8e4m3: Uint8Array, f8e5m2: Uint8Array, f16: Uint16Array, bf16: Uint16Array,
  u32: Uint32Array, i32: Int32Array, f32: Float32Array,
};

/** A bad index or a failed assertion in a kernel. Its name is that of the Python exception. */
export class KernelError extends Error {
  constructor(name, message) {
    super(message);
    this.name = name;
  }
}

export async function load(folder = new URL(".", import.meta.url), { device } = {}) {
  const base = new URL(folder, globalThis.location?.href);
  base.pathname = base.pathname.replace(/\/?$/, "/");
  const manifest = await (await download(new URL("manifest.json", base), { cache: "no-cache" })).json();
  if (manifest.format !== "kernelpy-bundle") throw new Error(`${base} does not hold a kernelpy bundle`);
  if (!(manifest.version <= VERSION)) {
    throw new Error(`the bundle has format version ${manifest.version}, but this kernelpy.js reads up to ${VERSION}`);
  }
  const isOwn = device === undefined;
  const bundle = new Bundle(manifest, base, isOwn ? await openDevice() : device, isOwn);
  try {
    return await Bundle.prepare(bundle);
  } catch (error) {
    bundle.destroy();
    throw error;
  }
}

async function openDevice() {
  if (!globalThis.navigator?.gpu) {
    throw new Error("WebGPU is not available: it needs a recent browser, and a page on https or localhost");
  }
  const adapter = await navigator.gpu.requestAdapter({ powerPreference: "high-performance" });
  if (!adapter) throw new Error("WebGPU has no adapter: the browser has found no GPU that it is allowed to use");
  return adapter.requestDevice();
}

async function download(url, options) {
  const response = await fetch(url, options).catch((cause) => {
    throw new Error(`cannot fetch ${url}; a bundle must come from a web server`, { cause });
  });
  if (!response.ok) throw new Error(`cannot fetch ${url}: the server answered ${response.status}`);
  return response;
}

class Bundle {
  #manifest; #base; #isOwnDevice; #log; #logBytes;
  #buffers = []; #owned = []; #commands = new Map(); #backups = new Map();
  #last = Promise.resolve();
  #ended = null; // why nothing more can run

  constructor(manifest, base, device, isOwnDevice) {
    if (typeof device?.createBuffer !== "function") throw new TypeError("device must be a GPUDevice");
    const outline = ({ name, dtype, shape }) => ({ name, dtype, shape: [...shape] });
    this.device = device;
    this.state = manifest.state.map(outline);
    this.functions = manifest.functions.map(({ name, inputs, outputs }) => (
      { name, inputs: inputs.map(outline), outputs: outputs.map(outline) }
    ));
    this.#manifest = manifest;
    this.#base = base;
    this.#isOwnDevice = isOwnDevice;
    device.lost.then(({ message }) => { this.#ended ??= `the GPU device was lost: ${message}`; });
  }

  static async prepare(bundle) {
    const { buffers, shaders, functions } = bundle.#manifest;
    const { STORAGE, COPY_SRC, COPY_DST } = GPUBufferUsage;
    const prints = shaders.some(({ sites }) => sites.some(({ error }) => !error));
    bundle.#logBytes = 4 * (LINES + (prints ? LINE_WORDS : 0));
    await bundle.#checked(() => {
      bundle.#buffers = buffers.map(({ bytes }) => bundle.#create(bytes, STORAGE | COPY_SRC | COPY_DST));
      bundle.#log = bundle.#create(bundle.#logBytes, STORAGE | COPY_SRC | COPY_DST);
    });
    const [pipelines] = await Promise.all([Promise.all(shaders.map((each) => bundle.#compile(each))), bundle.reset()]);
    await bundle.#checked(() => {
      const copies = []; // which the functions share
      for (const { name, steps } of functions) {
        bundle.#commands.set(name, bundle.#bind(steps, pipelines));
        bundle.#backups.set(name, atRisk(steps, bundle.#manifest).map((number) => (
          [bundle.#buffers[number], copies[number] ??= bundle.#create(buffers[number].bytes, COPY_SRC | COPY_DST)]
        )));
      }
    });
    return bundle;
  }

  async run(name, inputs) {
    if (typeof name !== "string") [name, inputs] = [this.#onlyFunction(), name];
    const entry = find(this.#manifest.functions, name, "function");
    const given = inputs ?? {};
    if (typeof given !== "object" || Array.isArray(given) || ArrayBuffer.isView(given)) {
      throw new TypeError(`${name} takes an object of inputs by name: ${names(entry.inputs)}`);
    }
    for (const key of Object.keys(given)) find(entry.inputs, key, `input of ${name}`);
    const data = entry.inputs.map((view) => {
      if (!Object.hasOwn(given, view.name)) throw new TypeError(`${name} needs the input "${view.name}"`);
      return elements(view, given[view.name]);
    });
    return this.#inTurn(async () => {
      for (const [at, view] of entry.inputs.entries()) await this.#write(view, data[at]);
      const log = { buffer: this.#log, start: 0, stop: this.#logBytes };
      const [words, ...results] = await this.#read([log, ...entry.outputs.map((view) => this.#span(view))], name);
      if (new Uint32Array(words)[HAS_FAULT]) await this.#rollBack(name);
      report(new Uint32Array(words), this.#manifest.shaders);
      return Object.fromEntries(entry.outputs.map((view, at) => [view.name, gathered(view, results[at])]));
    });
  }

  async get(name) {
    const view = find(this.#manifest.state, name, "state");
    return this.#inTurn(async () => gathered(view, ...await this.#read([this.#span(view)])));
  }

  async set(name, value) {
    const view = find(this.#manifest.state, name, "state"), data = elements(view, value);
    return this.#inTurn(() => this.#write(view, data));
  }

  async reset() {
    return this.#inTurn(async () => {
      const tensors = await this.#tensors(this.#manifest.weights);
      const initial = this.#manifest.buffers.map(({ bytes, tensor, offset }) => {
        if (tensor === undefined) return null;
        const data = tensors.get(tensor);
        if (!data || offset + data.length > bytes) throw new Error(`the weights have no "${tensor}" that fits`);
        return { data, offset };
      });
      await this.#checked(() => initial.forEach((each, number) => {
        if (each) this.#upload(this.#buffers[number], each.offset, each.data);
      }));
    });
  }

  async examples(name = this.#onlyFunction()) {
    const { functions, examples } = this.#manifest, entry = find(functions, name, "function");
    const tensors = await this.#tensors(examples), number = functions.indexOf(entry);
    if (entry.inputs.length && !tensors.size) return null;
    return Object.fromEntries(entry.inputs.map(({ name, dtype, shape }) => (
      [name, { data: new ARRAYS[dtype](tensors.get(`${number}.${name}`).slice().buffer), dtype, shape: [...shape] }]
    )));
  }

  destroy() {
    this.#ended ??= "this bundle has been destroyed";
    for (const buffer of this.#owned) buffer.destroy();
    if (this.#isOwnDevice) this.device.destroy();
  }

  #onlyFunction() {
    if (this.functions.length > 1) throw new TypeError(`name one of the functions: ${names(this.functions)}`);
    return this.functions[0].name;
  }

  /** Calls take effect in the order in which they were made, whether or not each was awaited. */
  #inTurn(work) {
    const result = this.#last.then(() => {
      if (this.#ended) throw new Error(this.#ended);
      return work();
    });
    this.#last = result.catch(() => {});
    return result;
  }

  /** WebGPU would only log its errors, and give zeros. `work` must not wait, since the page may share the device. */
  async #checked(work) {
    const kinds = ["validation", "internal", "out-of-memory"];
    let result, errors;
    for (const kind of kinds) this.device.pushErrorScope(kind);
    try {
      result = work();
    } finally {
      errors = Promise.all(kinds.map(() => this.device.popErrorScope()));
    }
    const error = (await errors).find(Boolean);
    if (error || this.#ended) throw new Error(this.#ended ?? `WebGPU failed: ${error.message}`);
    return result;
  }

  #create(size, usage) {
    this.#owned.push(this.device.createBuffer({ size, usage }));
    return this.#owned.at(-1);
  }

  /** The hash keeps a cache from mixing the files of two exports. */
  #download(file) {
    return download(new URL(`${file}?${this.#manifest.files[file].slice(0, 16)}`, this.#base));
  }

  /** The bytes of each tensor in a safetensors file. */
  async #tensors(file) {
    const data = await (await this.#download(file)).arrayBuffer();
    try {
      const length = Number(new DataView(data).getBigUint64(0, true));
      const header = JSON.parse(new TextDecoder().decode(new Uint8Array(data, 8, length)));
      delete header.__metadata__;
      return new Map(Object.entries(header).map(([name, { data_offsets: [start, stop] }]) => (
        [name, new Uint8Array(data, 8 + length + start, stop - start)]
      )));
    } catch (cause) {
      throw new Error(`${file} is truncated or damaged`, { cause });
    }
  }

  async #compile({ name, file, entry, log, bindings }) {
    const { device } = this, code = await (await this.#download(file)).text();
    const types = ["uniform", log && "storage", ...bindings.map((b) => b === "read" ? "read-only-storage" : "storage")];
    const entries = types.flatMap((type, binding) => (
      type ? [{ binding, visibility: GPUShaderStage.COMPUTE, buffer: { type } }] : []
    ));
    try {
      const [group, module] = await this.#checked(() => (
        [device.createBindGroupLayout({ entries }), device.createShaderModule({ code, label: file })]
      ));
      const layout = device.createPipelineLayout({ bindGroupLayouts: [group] });
      return { group, pipeline: await device.createComputePipelineAsync({ layout, compute: { module, entryPoint: entry } }) };
    } catch (cause) {
      throw new Error(`the browser could not compile kernel ${name}: ${cause.message}`, { cause });
    }
  }

  #bind(steps, pipelines) {
    const sizes = steps.map((step) => step.arguments ? roundUp(4 * (HEADER_WORDS + step.arguments.length), ALIGNMENT) : 0);
    const words = new Uint32Array(sizes.reduce((a, b) => a + b, ALIGNMENT) / 4);
    const uniform = this.#create(words.byteLength, GPUBufferUsage.UNIFORM | GPUBufferUsage.COPY_DST);
    let offset = 0;
    const commands = steps.map((step, number) => {
      if (step.op === "clear") return { cleared: this.#buffers[step.buffer] };
      words.set([step.shader + 1, number + 1, 0, 0, ...step.arguments], offset / 4);
      const resources = [
        { buffer: uniform, offset, size: sizes[number] },
        this.#manifest.shaders[step.shader].log && { buffer: this.#log },
        ...step.bindings.map(({ buffer, offset, bytes }) => ({ buffer: this.#buffers[buffer], offset, size: bytes })),
      ];
      offset += sizes[number];
      const { group: layout, pipeline } = pipelines[step.shader];
      const entries = resources.flatMap((resource, binding) => resource ? [{ binding, resource }] : []);
      return { pipeline, group: this.device.createBindGroup({ layout, entries }), workgroups: step.workgroups };
    });
    this.device.queue.writeBuffer(uniform, 0, words);
    return commands;
  }

  #rollBack(name) {
    return this.#checked(() => {
      const encoder = this.device.createCommandEncoder();
      for (const [buffer, copy] of this.#backups.get(name)) encoder.copyBufferToBuffer(copy, 0, buffer, 0, copy.size);
      this.device.queue.submit([encoder.finish()]);
    });
  }

  #encode(encoder, name) {
    let pass = null;
    encoder.clearBuffer(this.#log);
    for (const [buffer, copy] of this.#backups.get(name)) encoder.copyBufferToBuffer(buffer, 0, copy, 0, copy.size);
    for (const { cleared, pipeline, group, workgroups } of this.#commands.get(name)) {
      if (cleared) {
        pass?.end();
        pass = null;
        encoder.clearBuffer(cleared);
      } else {
        pass ??= encoder.beginComputePass();
        pass.setPipeline(pipeline);
        pass.setBindGroup(0, group);
        pass.dispatchWorkgroups(...workgroups);
      }
    }
    pass?.end();
  }

  #span(view) {
    return { buffer: this.#buffers[view.buffer], ...span(view) };
  }

  /** The bytes of these spans, after running the function `name` if there is one. */
  async #read(spans, name) {
    const { device } = this, usage = GPUBufferUsage.MAP_READ | GPUBufferUsage.COPY_DST, copies = [];
    try {
      await this.#checked(() => {
        const encoder = device.createCommandEncoder();
        if (name !== undefined) this.#encode(encoder, name);
        for (const { buffer, start, stop } of spans) {
          copies.push(device.createBuffer({ size: stop - start, usage }));
          encoder.copyBufferToBuffer(buffer, start, copies.at(-1), 0, stop - start);
        }
        device.queue.submit([encoder.finish()]);
      });
      await Promise.all(copies.map((copy) => copy.mapAsync(GPUMapMode.READ))).catch((cause) => {
        throw new Error(this.#ended ?? `WebGPU failed: ${cause.message}`, { cause });
      });
      return copies.map((copy) => copy.getMappedRange().slice(0));
    } finally {
      for (const copy of copies) copy.destroy();
    }
  }

  async #write(view, data) {
    const { buffer, start, stop } = this.#span(view);
    if (!isDense(view) || stop - start !== data.byteLength) { // other elements lie between these, or share their words
      const whole = new data.constructor(...await this.#read([{ buffer, start, stop }]));
      visit(view, (at, place) => { whole[place] = data[at]; });
      data = whole;
    }
    this.device.queue.writeBuffer(buffer, start, data);
  }

  /** Writes go by whole words, so this one has zeros around it. */
  #upload(buffer, offset, bytes) {
    if (offset % 4 || bytes.length % 4) {
      const padded = new Uint8Array(roundUp(offset + bytes.length, 4));
      padded.set(bytes, offset);
      [offset, bytes] = [0, padded];
    }
    this.device.queue.writeBuffer(buffer, offset, bytes);
  }
}

/** The numbers of the lasting buffers that these steps write, if they can fail. A fault stops no later dispatch. */
function atRisk(steps, { buffers, shaders }) {
  if (!steps.some(({ shader }) => shaders[shader]?.sites.some(({ error }) => error))) return [];
  const written = steps.flatMap((step) => (
    step.op === "clear" ? [step] : step.bindings.filter((_, at) => shaders[step.shader].bindings[at] === "read_write")
  ));
  return [...new Set(written.map(({ buffer }) => buffer))].filter((number) => buffers[number].tensor !== undefined);
}

// Views of buffers

const roundUp = (n, unit) => Math.ceil(n / unit) * unit;
const count = (shape) => shape.reduce((a, b) => a * b, 1);
const itemsize = ({ dtype }) => ARRAYS[dtype].BYTES_PER_ELEMENT;

/** The whole words that a view lies in, as offsets in bytes. */
function span(view) {
  if (!count(view.shape)) return { start: 0, stop: 0 };
  const reaches = view.shape.map((length, axis) => (length - 1) * view.strides[axis]);
  const [first, last] = [Math.min, Math.max].map((side) => reaches.reduce((at, n) => at + side(n, 0), view.offset));
  return { start: first - first % 4, stop: roundUp(last + itemsize(view), 4) };
}

function isDense(view) {
  const { shape, strides } = view;
  return shape.every((length, axis) => length === 1 || strides[axis] === itemsize(view) * count(shape.slice(axis + 1)));
}

/** Calls `f` with the number of each element in C order, and its place among the elements of the span. */
function visit(view, f) {
  const { shape, strides } = view, size = itemsize(view);
  let at = 0;
  const walk = (axis, offset) => {
    if (axis === shape.length) return f(at++, offset / size);
    for (let i = 0; i < shape[axis]; i++) walk(axis + 1, offset + i * strides[axis]);
  };
  walk(0, view.offset - span(view).start);
}

function gathered(view, bytes) {
  const { dtype, shape } = view, whole = new ARRAYS[dtype](bytes);
  let data = whole;
  if (!isDense(view) || whole.length !== count(shape)) {
    data = new ARRAYS[dtype](count(shape));
    visit(view, (at, place) => { data[at] = whole[place]; });
  }
  return { data, dtype, shape: [...shape] };
}

// What the page passes

const names = (items) => items.map(({ name }) => `"${name}"`).join(", ") || "none";

function find(items, name, what) {
  const found = items.find((item) => item.name === name);
  if (!found) throw new RangeError(`there is no ${what} named "${name}"; the names are ${names(items)}`);
  return found;
}

/** A checked copy of `value`, as a typed array in C order. */
function elements({ name, dtype, shape }, value) {
  const Typed = ARRAYS[dtype], wanted = `"${name}" must have the shape [${shape.join(", ")}]`;
  let data = value?.data ?? value, given = value?.data ? value.shape : undefined;
  if (typeof data === "number" || typeof data === "boolean") data = [data];
  if (Array.isArray(data)) {
    const lengths = [];
    for (let row = data; Array.isArray(row); row = row[0]) lengths.push(row.length);
    for (const length of lengths.slice(1)) {
      if (!data.every((row) => row?.length === length)) throw new RangeError(`${wanted}, but its rows differ in length`);
      data = data.flat();
    }
    given ??= lengths.length > 1 ? lengths : undefined;
    data = fromNumbers(name, dtype, data);
  }
  const isBytes = Typed === Uint8Array && data instanceof Uint8ClampedArray; // as a canvas gives
  if (!(data instanceof Typed || isBytes)) {
    throw new TypeError(`"${name}" holds ${dtype}, so it takes a ${Typed.name}, not ${data?.constructor?.name ?? data}`);
  }
  if (given && String(given) !== String(shape)) throw new RangeError(`${wanted}, not [${[...given].join(", ")}]`);
  if (data.length !== count(shape)) {
    throw new RangeError(`${wanted}, which is ${count(shape)} elements, but it has ${data.length}`);
  }
  return dtype === "bool" ? Typed.from(data, Boolean) : new Typed(data);
}

function fromNumbers(name, dtype, numbers) {
  if (/f16|f8/.test(dtype)) throw new TypeError(`"${name}" holds ${dtype}, so it takes a ${ARRAYS[dtype].name} of their bits`);
  const data = new ARRAYS[dtype](numbers.length);
  for (const [at, number] of numbers.entries()) {
    data[at] = number;
    const isNumber = typeof number === "number" || typeof number === "boolean";
    if (!isNumber || (dtype !== "f32" && data[at] !== Number(number))) {
      throw new TypeError(`"${name}" holds ${dtype}, but element ${at} is ${number}`);
    }
  }
  return data;
}

// What kernels report

/** Prints the lines in the log, and throws its fault. A record is a shader, a site, and two words for each value. */
function report(log, shaders) {
  const record = (at) => {
    const shader = shaders[log[at] - 1], site = shader.sites[log[at + 1]];
    const values = site.dtypes.map((dtype, k) => shown(dtype, log[at + 2 + 2 * k], log[at + 3 + 2 * k]));
    const text = site.texts.map((text, k) => text + (values[k] ?? "")).join("");
    return { shader, site, text, end: at + 2 + 2 * values.length };
  };
  let printed = "";
  for (let at = LINES; at < LINES + log[PRINTED] && log[at];) {
    const { text, end } = record(at);
    [printed, at] = [printed + text, end];
  }
  if (printed) console.log(printed.replace(/\n$/, ""));
  if (log[PRINTED] > LINE_WORDS) console.warn("kernelpy: the rest of the output did not fit the log");
  if (log[HAS_FAULT]) {
    const { shader, site, text } = record(FAULT);
    throw new KernelError(site.error, `in kernel ${shader.name}: ${text}\n  ${site.where}`);
  }
}

function shown(dtype, bits, high) {
  if (dtype.endsWith("64")) return BigInt(dtype === "i64" ? high | 0 : high) << 32n | BigInt(bits);
  if (dtype === "bool") return bits ? "True" : "False";
  if (dtype === "f8e5m2") return shown("f16", bits << 8);
  if (dtype === "f8e4m3") return (bits & 127) === 127 ? NaN : 256 * shown("f16", (bits & 128) << 8 | (bits & 127) << 7);
  if (dtype === "f16") {
    const exponent = bits >> 10 & 31, fraction = (bits & 1023) / 1024, sign = bits & 0x8000 ? -1 : 1;
    if (exponent === 31) return fraction ? NaN : sign * Infinity;
    return sign * (exponent ? (1 + fraction) * 2 ** (exponent - 15) : fraction * 2 ** -14);
  }
  const isFloat = dtype === "f32" || dtype === "bf16";
  const [value] = new ARRAYS[isFloat ? "f32" : dtype](Uint32Array.of(dtype === "bf16" ? bits << 16 : bits).buffer);
  return isFloat ? Number(value.toPrecision(7)) : value;
}
