// The gallery, with its filters.
function setUpGallery() {
  const [classSelect, orderSelect, search] = ["gallery-class", "gallery-order", "gallery-search"].map(getElement);
  const filters = [
    ["All", () => true],
    hasLabels && ["Mistakes", isMistake],
    hasLabels && ["Correct", (item) => ["correct", "detected"].includes(getOutcome(item))],
    !hasLabels && threshold && ["Labeled", (item) => !item.isRejected],
    threshold && ["Called unknown", (item) => item.isRejected],
    cells.some(isOther) && ["Other classes", isOther],
  ].filter(Boolean);
  const orders = [
    hasLabels && ["Most confident mistakes first", comparePriority],
    ["Input order", (a, b) => a.index - b.index],
    ["Most confident first", compareConfidence],
    ["Least confident first", (a, b) => compareConfidence(b, a)],
    threshold && ["Least familiar first", compareRawScore],
  ].filter(Boolean);
  const chips = filters.map(([name], index) => createButton({ onclick: () => renderGallery(index) }, name, createHtml("span")));

  function renderGallery(activeIndex) {
    const [classValue, query] = [classSelect.value, search.value.trim().normalize().toLowerCase()];
    const predicates = filters.map(([, predicate]) => (item) => (classValue === "" || getClass(item) === Number(classValue)) && predicate(item));
    const counts = predicates.map(countImages);
    chips.forEach((chip, index) => {
      chip.ariaPressed = index === activeIndex;
      chip.lastChild.textContent = formatNumber(counts[index]);
    });
    const matches = records.filter((record) => predicates[activeIndex](record) && record.name.toLowerCase().includes(query));
    showCards("gallery-list", matches.sort(orders[orderSelect.value][1]), { count: query ? matches.length : counts[activeIndex] });
    classSelect.onchange = orderSelect.onchange = search.oninput = () => renderGallery(activeIndex);
  }
  classSelect.append(createOption("", "Every class"), ...sortClasses(cells.map(getClass)).map((index) => createOption(index, classNames[index])));
  orderSelect.append(...orders.map(([name], index) => createOption(index, name)));
  getElement("gallery-filters").append(...chips);
  renderGallery(0);
}
if (getElement("gallery")) setUpGallery();
