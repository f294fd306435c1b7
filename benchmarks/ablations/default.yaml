# What each component of the default pipeline contributes. All rows read one build of each source.
questions: [okvqa, aokvqa]
multiple_choice: false
tables:
  who_answers:
    variants:
      both: {effort: high}
      vision model alone: {effort: low}
      reader alone: {answering: generate}
  context:
    settings: {effort: high}
    variants:
      all: {}
      no text: {show: [caption, objects]}
      no objects: {show: [caption, text]}
      no caption: {show: [objects, text]}
      question alone: {show: []}
  effort:
    grid:
      effort: [low, medium, high]
    baseline: medium
  candidates:
    settings: {effort: high}
    grid:
      candidates: [2, 5, 10]
    baseline: 10
