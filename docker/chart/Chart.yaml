apiVersion: v2
name: holdover
description: Sandboxes for AI-agent gateways that remember their files, as pods
type: application
version: 0.1.0
appVersion: 0.1.0
# For scheduling gates.
kubeVersion: ">=1.30.0-0"
