// Gathers the user's files as { path, file }, from a file dialog or a drop.

const COMPANION = /^(tokenizer.*\.json|.*config\.json|(labels|classes|metadata)\.\w+|.*[._]data)$/i;

export function chosenFiles(input) {
  return [...input.files]
    .map((file) => ({ path: file.webkitRelativePath || file.name, file }))
    .filter(({ path }) => !path.includes("/.")); // a clone's .git holds every weight again
}

export async function droppedFiles({ items }) {
  // The items are gone after the first await, so all are taken at once.
  const taken = [...items]
    .filter((item) => item.kind === "file")
    .map((item) => [item.webkitGetAsEntry(), item.getAsFile()]);
  const lists = taken.map(([entry, file]) =>
    entry?.isDirectory ? walk(entry) : [{ path: file.name, file }],
  );
  return (await Promise.all(lists)).flat();
}

/** A file that explains or completes another: a tokenizer, labels, a model's external data. */
export function isCompanion({ path }) {
  return COMPANION.test(path);
}

/** A newer file replaces an older one of the same path. */
export function joined(older, newer) {
  return [...new Map([...older, ...newer].map((each) => [each.path, each])).values()];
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
