// An upload is one file, so several go up as an uncompressed zip (PKWARE's APPNOTE, section 4.3).
// The zip refers to the files on disk: only a chunk at a time is in memory.

import { isCompanion } from "./files.js";

const CHUNK_BYTES = 2 ** 22;
const VERSION = 45;
// Sizes and offsets are always in Zip64's fields, since a model may pass 4 GB.
const IN_ZIP64 = 0xffffffff;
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
  const total = members.reduce((sum, { file, name }) => sum + 50 + name.length + file.size, 0);

  const [body, directory] = [[], []];
  let offset = 0;
  for (const { file, name } of members) {
    const crc = await crc32(file, (read) => {
      signal.throwIfAborted();
      onProgress((offset + read) / total);
    });
    const shared = [u16(VERSION, UTF8_NAMES, 0, 0, DATE), u32(crc, IN_ZIP64, IN_ZIP64)];
    const header = bytes(
      [u32(0x04034b50), shared, u16(name.length, 20), [...name]],
      [u16(1, 16), u64(file.size, file.size)],
    );
    body.push(header, file);
    directory.push(
      bytes(
        [u32(0x02014b50), u16(VERSION), shared, u16(name.length, 28, 0, 0, 0), u32(0, IN_ZIP64)],
        [[...name], u16(1, 24), u64(file.size, file.size, offset)],
      ),
    );
    offset += header.length + file.size;
  }
  const size = directory.reduce((sum, entry) => sum + entry.length, 0);
  const count = members.length;
  const end = bytes(
    [u32(0x06064b50), u64(44), u16(VERSION, VERSION), u32(0, 0), u64(count, count, size, offset)],
    [u32(0x07064b50, 0), u64(offset + size), u32(1)],
    [u32(0x06054b50), u16(0, 0, 0xffff, 0xffff), u32(IN_ZIP64, IN_ZIP64), u16(0)],
  );
  return new File([...body, ...directory, end], zipName(files));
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
const u64 = (...values) => values.flatMap((value) => u32(value, Math.floor(value / 2 ** 32)));
const bytes = (...fields) => new Uint8Array(fields.flat(Infinity));
