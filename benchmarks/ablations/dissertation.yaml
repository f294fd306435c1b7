# The grid of Bin Ali Alhaj's dissertation (2024): caption, objects or both, by detector and reader.
# Its readers were fine-tuned first. To compare with its scores, name your trained checkpoints as the models.
questions: okvqa
limit: 1000
protocol: lenient
settings:
  processor: processing/dissertation
  bits: 4
tables:
  contexts:
    grid:
      reader:
        7B: {model: meta-llama/Llama-2-7b-chat-hf}
        13B: {model: meta-llama/Llama-2-13b-chat-hf}
      context:
        caption + Detic: {}
        caption + YOLOv5: {detector: yolov5su.pt}
        caption: {show: [caption]}
        Detic: {show: [objects]}
        YOLOv5: {detector: yolov5su.pt, show: [objects]}
