"""A method and a task for dlm-pretrain. docs/new-method.md explains them."""
