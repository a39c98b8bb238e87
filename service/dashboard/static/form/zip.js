// An upload is one file, so several go up as an uncompressed zip (PKWARE's APPNOTE, section 4.3).
// The zip refers to the files on disk: only a chunk at a time is in memory.

import { ApiError } from "../app/api.js";
import { isCompanion } from "./files.js";

const MOST_FILES = 0xfffe;
const MOST_BYTES = 0xfffffffe;
const CHUNK_BYTES = 2 ** 22;
const VERSION = 20;
const UTF8_NAMES = 0x0800;
// Always 1980-01-01, so that the same files make the same bytes, which the server stores once.
const DATE = 0x0021;

const CRC_TABLE = Int32Array.from({ length: 256 }, (_, byte) => {
  for (let bit = 0; bit < 8; bit++) byte = (byte >>> 1) ^ (byte & 1 ? 0xedb88320 : 0);
  return byte;
});

export async function asOneFile(files, onProgress, signal) {
  if (files.length === 1 && !files[0].path.includes("/")) return files[0].file;
  const members = files
    .map(({ path, file }) => ({ path, file, name: new TextEncoder().encode(path) }))
    .sort((a, b) => (a.path < b.path ? -1 : 1));
  const total = members.reduce((sum, { file, name }) => sum + 76 + 2 * name.length + file.size, 0);
  if (members.length > MOST_FILES || total > MOST_BYTES) {
    const limits = "The browser packs at most 4 GB and 65,534 files";
    throw new ApiError(413, `${limits}: zip them yourself, and choose the zip.`);
  }

  const [body, directory] = [[], []];
  let [offset, directorySize] = [0, 0];
  for (const { file, name } of members) {
    const crc = await crc32(file, (read) => {
      signal.throwIfAborted();
      onProgress((offset + read) / total);
    });
    const shared = [
      u16(VERSION, UTF8_NAMES, 0, 0, DATE),
      u32(crc, file.size, file.size),
      u16(name.length, 0),
    ];
    body.push(new Uint8Array([u32(0x04034b50), shared].flat(2)), name, file);
    const entry = [u32(0x02014b50), u16(VERSION), shared, u16(0, 0, 0), u32(0, offset)];
    directory.push(new Uint8Array(entry.flat(2)), name);
    offset += 30 + name.length + file.size;
    directorySize += 46 + name.length;
  }
  const end = [
    u32(0x06054b50),
    u16(0, 0, members.length, members.length),
    u32(directorySize, offset),
    u16(0),
  ];
  return new File([...body, ...directory, new Uint8Array(end.flat())], zipName(files));
}

/** After the folder, or the file that the others accompany. */
function zipName(files) {
  const { path } = files.find((each) => !isCompanion(each)) ?? files[0];
  return `${path.includes("/") ? path.split("/")[0] : path.replace(/\.[^.]*$/, "")}.zip`;
}

async function crc32(file, onChunk) {
  let crc = -1;
  for (let start = 0; start < file.size; start += CHUNK_BYTES) {
    onChunk(start);
    const chunk = new Uint8Array(await file.slice(start, start + CHUNK_BYTES).arrayBuffer());
    for (let at = 0; at < chunk.length; at++)
      crc = (crc >>> 8) ^ CRC_TABLE[(crc ^ chunk[at]) & 0xff];
  }
  return ~crc >>> 0;
}

// Little-endian fields, as lists of bytes.
const u16 = (...values) => values.flatMap((value) => [value & 0xff, (value >>> 8) & 0xff]);
const u32 = (...values) => values.flatMap((value) => u16(value, value >>> 16));
