// Gathers the user's files as { path, file }, from a file dialog or a drop.

const SETTING =
  /^(tokenizer.*\.json|.*config\.json|.*_tokens(_map)?\.json|vocab\.\w+|merges\.txt|classes\.txt|.*\.(model|jinja))$/i;
const PART = /^((labels?|metadata)\.\w+|.*([._]data|\.bin))$/i;
const FOR_DATA = /^(classes\.txt|labels?\.\w+|[^/]*\.(csv|tsv|jsonl|parquet|npz))$/i;

export function chosenFiles(input) {
  return [...input.files]
    .map((file) =>
      file.webkitRelativePath ? { path: file.webkitRelativePath, file } : loose(file),
    )
    .filter(({ path }) => !path.includes("/.")); // a clone's .git holds every weight again
}

export async function droppedFiles({ items }) {
  // The items are gone after the first await, so all are taken at once.
  const taken = [...items]
    .filter((item) => item.kind === "file")
    .map((item) => [item.webkitGetAsEntry(), item.getAsFile()]);
  const lists = taken.map(([entry, file]) => (entry?.isDirectory ? walk(entry) : [loose(file)]));
  return (await Promise.all(lists)).flat();
}

/** A file that came with the model and says how its inputs are made, such as a tokenizer. */
export function isSetting({ path }) {
  return !path.includes("/") && SETTING.test(path);
}

/** A file that explains or completes another: a setting, labels, a model's external data. */
export function isCompanion(each) {
  return isSetting(each) || (!each.path.includes("/") && PART.test(each.path));
}

export function isForModel({ path }) {
  return /^[^/]*\.(onnx([._]data)?|safetensors)$/i.test(path);
}

/** A text file that comes among a model's files is taken to be one of them. */
export function isForData(each, files) {
  const isLoneText = files.length === 1 && /^[^/]*\.txt$/i.test(each.path) && !isSetting(each);
  return isLoneText || FOR_DATA.test(each.path);
}

/** The files by what a list shows: each loose one, and each file or subfolder of a folder. */
export function byEntry(files) {
  return Map.groupBy(files, ({ path }) => path.match(/^([^/]*\/?){1,2}/)[0]);
}

/** A newer file replaces an older one of the same path. */
export function joined(older, newer) {
  return [...new Map([...older, ...newer].map((each) => [each.path, each])).values()];
}

/** Companions are known by name, but a browser saves a second download as "config (1).json". */
function loose(file) {
  const original = { path: file.name.replace(/ ?\(\d+\)(?=\.\w+$)/, ""), file };
  return isCompanion(original) ? original : { path: file.name, file };
}

async function walk(entry) {
  if (entry.name.startsWith(".")) return [];
  if (entry.isFile) {
    const file = await new Promise((resolve, reject) => entry.file(resolve, reject));
    return [{ path: entry.fullPath.slice(1), file }];
  }
  const reader = entry.createReader();
  const found = [];
  for (;;) {
    const batch = await new Promise((resolve, reject) => reader.readEntries(resolve, reject));
    if (batch.length === 0) return found.flat();
    found.push((await Promise.all(batch.map(walk))).flat());
  }
}
