// The little that worker.js uses of the module that the build makes.

interface Engine {
  FS: {
    mkdir(path: string): void;
    chdir(path: string): void;
    mount(kind: unknown, options: { files: File[] }, path: string): void;
  };
  WORKERFS: unknown;
  start(name: string, request: object, report: (news: unknown) => void, end: (error?: string) => void): void;
}

export default function createEngine(options: {
  onAbort(cause: unknown): void;
  printErr(line: string): void;
}): Promise<Engine>;
