// The lists of probably mislabeled images, and of duplicates of training images.
function createMislabeledCard(record) {
  const suggestion = [createTruncated("looks like", "muted"), createTruncated(classNames[record.suggestedLabel], "", "b")];
  return [createFrame(record), createCaption(record, ...suggestion, createTruncated(`label: ${classNames[record.label]}`))];
}

function createPairCard(record) {
  const createHalf = (title, image, label) =>
    createHtml("span", {}, createFrame(image), createCaption(image, createHtml("b", {}, title), createTruncated(`label: ${label}`)));
  const placeholder = createHtml("span", { class: "placeholder muted small" }, "Its features match a training image's, which is not shown.");
  const { original } = record;
  return [createHalf("Test", record, classNames[record.label]), original ? createHalf("Training", original, original.label) : placeholder];
}

if (report.mislabeledCount) {
  const mislabeled = records.filter((record) => record.labelOdds).sort((a, b) => b.labelOdds - a.labelOdds);
  showCards("mislabeled-list", mislabeled, { count: report.mislabeledCount, firstPageSize: 10, createCard: createMislabeledCard });
}
if (report.duplicateCount) {
  const duplicates = records.filter((record) => record.isDuplicate).sort((a, b) => !a.original - !b.original || a.index - b.index);
  const pairOptions = duplicates.some((record) => record.original) && { createCard: createPairCard, asPairs: true };
  showCards("duplicate-list", duplicates, { count: report.duplicateCount, firstPageSize: 6, ...pairOptions });
}
