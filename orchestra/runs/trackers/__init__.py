"""TensorBoard, Weights & Biases and MLflow. Each client lives in a process of its own."""
