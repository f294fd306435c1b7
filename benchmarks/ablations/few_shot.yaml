# The sweeps of Xenos et al. (EMNLP 2023), each around their final setting: m = 9, n = 10, k = 5.
questions: okvqa
protocol: squad
settings:
  processor: processing/few_shot
  model: meta-llama/Llama-2-13b-hf
  examples: okvqa
tables:
  m:
    grid:
      guided_captions: [1, 3, 5, 7, 9, 11]
    baseline: 9
  n:
    grid:
      shots: [1, 2, 4, 6, 8, 10]
    baseline: 10
  k:
    grid:
      prompts: [1, 2, 3, 4, 5, 6]
    baseline: 5
  choice_of_shots:
    variants:
      similarity: {}
      random: {shot_selection: random}
      # Their third strategy compares MCAN's hidden states. Add them as a column to the questions and examples, and use:
      # latent: {shot_selection: latent, shot_vectors: mcan}
  captions:
    variants:
      question-guided: {}
      generic: {guided_captions: 0, caption_max_tokens: 20, show: [caption]}
