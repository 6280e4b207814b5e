// GPUDevice comes from TypeScript's DOM library, or from @webgpu/types in releases that lack it.

export type DType = "bool" | "i8" | "u8" | "i16" | "u16" | "i32" | "u32" | "f8e4m3" | "f8e5m2" | "f16" | "bf16" | "f32";

/** Elements in C order. A bool is a byte, and a half is its bits in a Uint16Array. */
export type Data = Int8Array | Uint8Array | Int16Array | Uint16Array | Int32Array | Uint32Array | Float32Array;

export interface Tensor {
  data: Data;
  dtype: DType;
  shape: number[];
}

export type Numbers = number | boolean | readonly Numbers[];

/** A typed array of the right dtype, or plain numbers, flat or nested. A shape is checked wherever one is given. */
export type Value = Data | Uint8ClampedArray | Numbers | { data: Data | Numbers; shape?: readonly number[] };

export interface Description {
  name: string;
  dtype: DType;
  shape: number[];
}

/** Calls take effect in the order in which they were made, whether or not each was awaited. */
export interface Bundle {
  readonly device: GPUDevice;
  readonly functions: readonly { name: string; inputs: Description[]; outputs: Description[] }[];
  readonly state: readonly Description[];
  /** Runs a function, and gives its outputs by name. It rejects with a KernelError if a kernel fails a check. */
  run(name: string, inputs?: Record<string, Value>): Promise<Record<string, Tensor>>;
  /** The same, in a bundle with one function. */
  run(inputs?: Record<string, Value>): Promise<Record<string, Tensor>>;
  /** A copy of a parameter, or of other state. */
  get(name: string): Promise<Tensor>;
  set(name: string, value: Value): Promise<void>;
  /** Puts all state back as it was exported. */
  reset(): Promise<void>;
  /** The inputs that a function was exported with, or null if the export left them out. */
  examples(name?: string): Promise<Record<string, Tensor> | null>;
  /** Frees the buffers, and the device unless the page gave it. */
  destroy(): void;
}

/** A bad index or a failed assertion in a kernel. Its name is that of the Python exception. */
export class KernelError extends Error {
  private constructor();
}

/** Fetches and compiles the bundle in `folder`, which by default is that of this module. */
export function load(folder?: string | URL, options?: { device?: GPUDevice }): Promise<Bundle>;
