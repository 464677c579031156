# One GPU for each pod. Build docker/Dockerfile, push it where your cluster can pull it, and name it below.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: bulkhead
spec:
  replicas: 1
  selector:
    matchLabels: {app: bulkhead}
  template:
    metadata:
      labels: {app: bulkhead}
      # With an API key, Triton's own ports stay inside the pod, and Prometheus needs the key as its bearer token.
      annotations: {prometheus.io/scrape: "true", prometheus.io/port: "3000"}
    spec:
      terminationGracePeriodSeconds: 630 # open streams get ten minutes
      containers:
        - name: bulkhead
          image: bulkhead:0.1.0
          args: [--model-id, HuggingFaceTB/SmolLM2-135M-Instruct, --port, "3000", --json-output]
          env:
            - name: HF_TOKEN
              valueFrom:
                secretKeyRef: {name: bulkhead, key: hf-token, optional: true}
            - name: BULKHEAD_API_KEY
              valueFrom:
                secretKeyRef: {name: bulkhead, key: api-key, optional: true}
          ports:
            - {name: http, containerPort: 3000}
          resources:
            requests: {cpu: "4", memory: 16Gi}
            limits: {nvidia.com/gpu: "1"}
          # Liveness holds through loading and recovery, so no startup probe has to guess how long those take.
          livenessProbe:
            httpGet: {path: /health/live, port: http}
            initialDelaySeconds: 15
            periodSeconds: 20
            timeoutSeconds: 10
            failureThreshold: 6
          readinessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 5
            timeoutSeconds: 10
            failureThreshold: 2
          lifecycle:
            preStop: # new requests are refused from SIGTERM on, so the Service has to let go of the pod first
              exec: {command: [sleep, "10"]}
          volumeMounts:
            - {name: shm, mountPath: /dev/shm}
            - {name: models, mountPath: /data}
      volumes:
        - name: shm
          emptyDir: {medium: Memory, sizeLimit: 2Gi}
        - name: models
          emptyDir: {}
---
apiVersion: v1
kind: Service
metadata:
  name: bulkhead
  labels: {app: bulkhead}
spec:
  selector: {app: bulkhead}
  ports:
    - {name: http, port: 80, targetPort: http}
