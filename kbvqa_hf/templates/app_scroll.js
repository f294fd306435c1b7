// Scrolls to each new question, whose card then shows its progress, error or answer. Gradio defines `element` and `watch`.
let newestCardId;
watch("value", () => {
  const card = element.querySelector(".kb-card");
  if (!card || card.dataset.cardId === newestCardId) return;
  newestCardId = card.dataset.cardId;
  const { top } = card.getBoundingClientRect();
  if (top < 0 || top > window.innerHeight / 3) card.scrollIntoView({ block: "start" });
});
