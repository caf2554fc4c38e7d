/** A GGUF file's URL, a local file, or all the shards of a split model as either. */
export type Source = string | URL | File | (string | URL | File)[];

export interface Progress {
  /** Such as "downloading" or "loading". */
  task: string;
  done: number;
  /** In bytes, as `done` is; 0 if the server does not say. */
  total: number;
}

export interface LoadOptions {
  /** Tokens in the KV cache. The default is 4,096. */
  context?: number;
  /** Replies that are computed at once; others wait. The default is 1. */
  sequences?: number;
  /** Of the KV cache. */
  cacheType?: "f16" | "q8_0" | "q4_0";
  onProgress?: (progress: Progress) => void;
  signal?: AbortSignal;
}

export interface ToolCall {
  id: string;
  name: string;
  /** A JSON object. */
  arguments: string;
}

export interface Message {
  role: "system" | "user" | "assistant" | "tool";
  content?: string;
  reasoning?: string;
  toolCalls?: ToolCall[];
  /** The call that a message of the role "tool" answers. */
  toolCallId?: string;
}

/** What is left out takes the value that the model's maker recommends. */
export interface GenerateOptions {
  maxTokens?: number;
  temperature?: number;
  topK?: number;
  topP?: number;
  minP?: number;
  repeatPenalty?: number;
  seed?: number;
  stop?: string[];
  /** Holds the answer to this schema. */
  jsonSchema?: object;
  /** Aborting it, like leaving the loop, stops the reply. */
  signal?: AbortSignal;
}

export interface ChatOptions extends GenerateOptions {
  /** In OpenAI's form. */
  tools?: object[];
  reasoning?: boolean;
}

export type Event =
  | { type: "text" | "reasoning"; text: string }
  | ({ type: "tool_call" } & ToolCall)
  | {
      type: "finish";
      reason: "end" | "stop" | "length" | "context" | "tool_calls";
      promptTokens: number;
      cachedTokens: number;
      generatedTokens: number;
    };

export interface Model {
  /** The most tokens in a prompt and its reply together. */
  readonly context: number;
  /** A model either embeds or generates. */
  readonly embeds: boolean;
  chat(messages: Message[], options?: ChatOptions): AsyncGenerator<Event>;
  complete(prompt: string, options?: GenerateOptions): AsyncGenerator<Event>;
  /** A unit vector for each text. */
  embed(texts: string[]): Promise<Float32Array[]>;
  /** Frees the GPU's memory. Calls that are under way fail. */
  close(): void;
}

export interface Outcome {
  name: string;
  /** Empty if the case passed. */
  failure: string;
}

/** One sentence on what this browser lacks, or null if Millrace can run. */
export function whyUnsupported(): Promise<string | null>;

/** Loads a model on the GPU, in a worker. What is downloaded is kept for the next visit. */
export function load(source: Source, options?: LoadOptions): Promise<Model>;

/** Deletes the downloads that were kept. */
export function forgetDownloads(): Promise<void>;

/** Compares the GPU's operators with the reference, as `millrace check` does: those whose name holds `filter`. */
export function check(filter?: string): AsyncGenerator<Outcome>;
