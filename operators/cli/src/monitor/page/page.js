// Fetches the page again, and changes the one on the screen to match. Nodes that stay keep their selection, focus and scroll.

const keyOf = (node) => `${node.nodeName} ${node.id || node.dataset?.key || ""}`;

function isInUse(node) {
  const selection = getSelection();
  return node.contains(document.activeElement) || (!selection.isCollapsed && selection.containsNode(node, true));
}

// Replaces only the characters that differ, since a selection loses those that are replaced.
function updateText(old, text) {
  const [was, shortest] = [old.data, Math.min(old.length, text.length)];
  let [start, end] = [0, 0];
  while (start < shortest && was[start] === text[start]) start++;
  while (start + end < shortest && was.at(-1 - end) === text.at(-1 - end)) end++;
  old.replaceData(start, was.length - start - end, text.slice(start, text.length - end));
}

function updateAttributes(old, fresh) {
  for (const { name } of [...old.attributes]) {
    // Whether an explanation is open is the reader's choice.
    if (!fresh.hasAttribute(name) && name !== "open") old.removeAttribute(name);
  }
  for (const { name, value } of fresh.attributes) {
    if (old.getAttribute(name) !== value) old.setAttribute(name, value);
  }
}

function updateChildren(old, fresh) {
  const unmatched = new Map();
  for (const node of old.childNodes) {
    if (!unmatched.has(keyOf(node))) unmatched.set(keyOf(node), []);
    unmatched.get(keyOf(node)).push(node);
  }
  const children = [...fresh.childNodes].map((node) => update(unmatched.get(keyOf(node))?.shift(), node));
  for (const node of [...unmatched.values()].flat()) {
    // A row that newer ones have pushed off its list stays while it is in use.
    if (node.nodeName !== "TBODY" || !isInUse(node)) node.remove();
  }
  let next = old.firstChild;
  for (const node of children) {
    // A node that is moved loses the focus and the selection, so the others move around one that is in use.
    if (node === next || (node.parentNode === old && isInUse(node))) next = node.nextSibling;
    else old.insertBefore(node, next);
  }
}

// Makes `old` like `fresh`, and returns the node that belongs on the screen.
function update(old, fresh) {
  if (!old) return fresh;
  if (old.isEqualNode(fresh)) return old;
  if (old.nodeType === Node.ELEMENT_NODE) {
    updateAttributes(old, fresh);
    updateChildren(old, fresh);
  } else {
    updateText(old, fresh.data);
  }
  return old;
}

async function refresh() {
  let fresh = null;
  try {
    const response = await fetch(location.href, { signal: AbortSignal.timeout(10000) });
    if (response.ok) fresh = new DOMParser().parseFromString(await response.text(), "text/html").querySelector("main");
  } catch {
    // The banner reports the failure.
  }
  setTimeout(refresh, 2000);
  document.getElementById("offline").hidden = fresh !== null;
  if (fresh) update(document.querySelector("main"), fresh);
}
setTimeout(refresh, 2000);
