// Values in Deno. `codec.py` and `value_file.py` describe the format.

const MAX_DEPTH = 100;
const MAX_JSON = 64 << 20;
const SAFE = BigInt(Number.MAX_SAFE_INTEGER);

class Unfit extends Error {}
class Missing extends Unfit {}

/** Rows as objects. What `map`, `filter` and `slice` make of it is a table too. */
class Table extends Array {}

// A Date has milliseconds and no zone, so one that is unchanged goes back as it came.
const dates = new WeakMap();
let taken = {};
// For each name that a Python cell passed, its value as it came and Python's digest of that.
const copies = new Map();

const isRecord = (value) =>
  typeof value === "object" && value !== null &&
  [Object.prototype, null].includes(Object.getPrototypeOf(value));

const mapValues = (object, change) =>
  Object.fromEntries(Object.entries(object).map(([key, item]) => [key, change(item)]));

function decodeTable(columns, rows) {
  const twice = columns.find((name, n) => columns.indexOf(name) < n);
  if (twice !== undefined) throw new Unfit(`two of its columns are named '${twice}'; rename one`);
  const record = (row) => Object.fromEntries(row.map((item, n) => [columns[n], decode(item)]));
  return Table.from(rows, record);
}

function exactly(decimal) {
  const digits = (text) => text.replace(/e.*|\D/gi, "").replace(/^0+|0+$/g, "");
  if (digits(String(Number(decimal))) === digits(decimal)) return Number(decimal);
  throw new Unfit(`a JavaScript number cannot hold ${decimal}; convert it with str or float`);
}

function decode(document) {
  if (typeof document !== "object" || document === null) return document;
  if (Array.isArray(document)) return document.map(decode);
  if (!Object.hasOwn(document, "$")) return mapValues(document, decode);
  const content = document.v;
  switch (document.$) {
    case "int":
      return content.startsWith("-") ? -BigInt(content.slice(1)) : BigInt(content);
    case "float":
      return { nan: NaN, inf: Infinity, "-inf": -Infinity }[content];
    case "decimal":
      return exactly(content);
    case "bytes":
      return Uint8Array.fromBase64(content);
    case "tuple":
      return decode(content);
    case "set":
    case "frozenset":
      return new Set(decode(content));
    case "map": {
      const pairs = decode(content);
      const named = pairs.every(([key]) => typeof key === "string");
      return named ? Object.fromEntries(pairs) : new Map(pairs);
    }
    case "date":
    case "datetime": {
      const naive = /T[\d:.]+$/.test(content);
      const date = new Date(naive ? `${content}Z` : content);
      dates.set(date, [date.getTime(), document]);
      return date;
    }
    case "time":
      return Temporal.PlainTime.from(content);
    case "timedelta": {
      const [days, seconds, rest] = content.map(BigInt);
      const whole = (days * 86400n + seconds) * 1000000n + rest;
      const [s, us] = [whole / 1000000n, whole % 1000000n].map(Number);
      return Temporal.Duration.from({ seconds: s, microseconds: us });
    }
    case "rows":
      return decodeTable(document.columns, content);
    case "uuid":
      return content;
  }
  throw new Unfit(`JavaScript has no ${document.$}; convert it first`);
}

function encode(value, depth = 0) {
  const inner = (item) => encode(item, depth + 1);
  if (value === undefined || value === null) return null;
  switch (typeof value) {
    case "string":
    case "boolean":
      return value;
    case "number":
      if (
        Number.isSafeInteger(value) ? !Object.is(value, -0) : Number.isFinite(value) && value % 1
      ) {
        return value;
      }
      return { $: "float", v: Object.is(value, -0) ? "-0.0" : String(value) };
    case "bigint":
      if (-SAFE <= value && value <= SAFE) return Number(value);
      return { $: "int", v: value < 0 ? `-0x${(-value).toString(16)}` : `0x${value.toString(16)}` };
  }
  if (depth >= MAX_DEPTH) throw new Unfit(`it holds itself, or is nested over ${MAX_DEPTH} deep`);
  if (value instanceof Table && value.every(isRecord)) {
    const columns = [...new Set(value.flatMap(Object.keys))];
    const cell = (row, name) => inner(Object.hasOwn(row, name) ? row[name] : null);
    return { $: "rows", columns, v: Array.from(value, (row) => columns.map((n) => cell(row, n))) };
  }
  if (value instanceof ArrayBuffer) value = new Uint8Array(value);
  if (value instanceof Uint8Array) return { $: "bytes", v: value.toBase64() };
  if (Array.isArray(value) || ArrayBuffer.isView(value)) return Array.from(value, inner);
  if (value instanceof Set) return { $: "set", v: Array.from(value, inner) };
  if (value instanceof Map) return { $: "map", v: Array.from(value, (pair) => pair.map(inner)) };
  if (value instanceof Date) {
    const [time, document] = dates.get(value) ?? [];
    if (time === value.getTime()) return document;
    return isNaN(value) ? null : { $: "datetime", v: value.toISOString().replace("Z", "+00:00") };
  }
  if (value instanceof Temporal.Duration) {
    const { seconds, milliseconds, microseconds } = value.round({ largestUnit: "seconds" });
    return { $: "timedelta", v: [0, seconds, 1000 * milliseconds + microseconds] };
  }
  const precisely = { fractionalSecondDigits: 6 };
  if (value instanceof Temporal.PlainDate) return { $: "date", v: value.toString() };
  if (value instanceof Temporal.PlainTime) return { $: "time", v: value.toString(precisely) };
  if (value instanceof Temporal.PlainDateTime) {
    return { $: "datetime", v: value.toString(precisely) };
  }
  if (value instanceof Temporal.Instant) {
    return { $: "datetime", v: value.toString({ ...precisely, timeZone: "UTC" }) };
  }
  if (isRecord(value)) {
    return Object.hasOwn(value, "$")
      ? encode(new Map(Object.entries(value)), depth)
      : mapValues(value, inner);
  }
  const kind = value.constructor?.name ?? typeof value;
  throw new Unfit(
    `it is or holds a ${kind}, which is neither plain data nor a table; convert it first`,
  );
}

function read(path) {
  const data = Deno.readFileSync(path);
  let at = 0;
  return [0, 1].map(() => {
    const end = at + 4 + new DataView(data.buffer, data.byteOffset).getUint32(at);
    const part = data.subarray(at + 4, at = end);
    return JSON.parse(new TextDecoder().decode(part));
  });
}

function write(path, header, values) {
  const parts = [header, values].map((part) => new TextEncoder().encode(JSON.stringify(part)));
  if (parts[1].length > MAX_JSON) throw new Unfit("it is over 64 MB as JSON; use a file");
  const data = new Uint8Array(8 + parts[0].length + parts[1].length);
  let at = 0;
  for (const part of parts) {
    new DataView(data.buffer).setUint32(at, part.length);
    data.set(part, at + 4);
    at += 4 + part.length;
  }
  Deno.writeFileSync(path, data);
}

function look(name, what, getter) {
  try {
    return getter();
  } catch (error) {
    if (error instanceof ReferenceError) {
      throw new Missing(`the session has no ${what} named '${name}'`);
    }
    throw error;
  }
}

/** As text, or null if it can no longer travel. */
function content(getter) {
  try {
    return JSON.stringify(encode(getter()));
  } catch {
    return null;
  }
}

function state(name, getter, current) {
  const [given, origin] = copies.get(name) ?? [];
  if (origin === undefined) return "missing";
  if (origin === current) return "current";
  return content(getter) === given ? "missing" : "own";
}

const DONE = { type: "Done" };

/** The headers are those of `protocol.ValueOrder` and `protocol.ValueReply`. */
async function answer(header, values, access) {
  if (header.type === "CompareCopies") {
    const { current } = header;
    const states = [...access].map(([name, [get]]) => [name, state(name, get, current[name])]);
    return [{ type: "CopyStates", states: Object.fromEntries(states) }, {}];
  }
  if (header.type === "GetValues") {
    return [
      DONE,
      Object.fromEntries(
        [...access].map(([name, [get]]) => [name, encode(look(name, "variable", get))]),
      ),
    ];
  }
  if (header.type === "CallFunction") {
    const [[name, [get, call]]] = access;
    look(name, "function", get);
    const options = Object.keys(values.keywords).length ? [values.keywords] : [];
    return [DONE, { result: encode(await call([...values.arguments, ...options])) }];
  }
  taken = values;
  for (const [name, origin] of Object.entries(header.origins)) {
    copies.set(name, [content(() => values[name]), origin]);
  }
  const constants = [];
  for (const [name, [get, set]] of access) {
    try {
      try {
        get();
      } catch {
        globalThis[name] = undefined;
      }
      set(values[name]);
      if (!Object.is(get(), values[name])) constants.push(name);
    } catch {
      constants.push(name);
    }
  }
  return [constants.length ? { type: "MustDeclare", constants } : DONE, {}];
}

/** `access` has, for each name, a getter and then a setter or a caller. */
export async function serve(path, access) {
  try {
    const [header, values] = read(path);
    write(path, ...await answer(header, mapValues(values, decode), new Map(access)));
  } catch (error) {
    if (!(error instanceof Unfit)) throw error;
    write(path, { type: "Problem", text: error.message, missing: error instanceof Missing }, {});
  }
}

/** A value of the last `set`, for a constant, which only a new declaration can replace. */
export const take = (name) => taken[name];
