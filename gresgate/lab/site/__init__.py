"""The lab as a site runs it: the image and the chart on a node with a real kubelet."""
