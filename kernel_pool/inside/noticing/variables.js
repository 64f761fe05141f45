// Run in Deno as `(variables)(file)`. It notes each variable that a cell or a module of the project
// asks for in vain. A second call only changes the file.
(file) => {
  const { get, has } = Deno.env;
  const internal = Deno[Deno.internal];
  const watched = (read) => (name) => {
    if (typeof name === "string" && name && !has(name)) {
      const frames = new Error().stack.split("\n").slice(2);
      const caller = frames.find((frame) => !/\b(ext|node):/.test(frame));
      if (caller && !/\/npm\/|\/node_modules\/|https?:|jsr:/.test(caller)) {
        Deno.writeTextFileSync(internal.kpoolNotes, `variable\0${name}\n`, { append: true });
      }
    }
    return read(name);
  };
  if (!internal.kpoolNotes) Object.assign(Deno.env, { get: watched(get), has: watched(has) });
  internal.kpoolNotes = file;
}
