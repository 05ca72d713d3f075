// Fetches the page again, and replaces the sections that differ, unless someone is typing or selecting in them.
async function refresh() {
  let answered = false;
  try {
    const response = await fetch(location.href, { signal: AbortSignal.timeout(10000) });
    const page = new DOMParser().parseFromString(await response.text(), "text/html");
    const selection = getSelection();
    for (const section of page.querySelectorAll("main > [id]")) {
      const old = document.getElementById(section.id);
      const inUse = old.contains(document.activeElement) && document.activeElement.matches("input");
      const selected = !selection.isCollapsed && old.contains(selection.anchorNode);
      if (!old.isEqualNode(section) && !inUse && !selected) old.replaceWith(section);
    }
    answered = response.ok;
  } catch {
    // The offline banner below reports the failure.
  }
  document.getElementById("offline").hidden = answered;
  setTimeout(refresh, 2000);
}
setTimeout(refresh, 2000);
