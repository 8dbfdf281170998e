# kubectl create secret generic snugllm --from-literal=api-key=...
# kubectl apply -f deploy/kubernetes.yaml
apiVersion: apps/v1
kind: Deployment
metadata:
  name: snugllm
spec:
  replicas: 1
  strategy:
    type: Recreate # the new pod needs the old one's GPU and volume
  selector:
    matchLabels: {app: snugllm}
  template:
    metadata:
      labels: {app: snugllm}
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "8000"
    spec:
      terminationGracePeriodSeconds: 80 # more than the pause below and --shutdown-timeout together
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        fsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: snugllm
          image: snugllm # replace with where you pushed it
          args: [google/gemma-4-E2B-it, --kv-cache-dtype, int8_per_token_head,
                 --disable-access-log-for-endpoints, "/health,/metrics"]
          env:
            - name: VLLM_API_KEY
              valueFrom:
                secretKeyRef: {name: snugllm, key: api-key}
            - name: HF_TOKEN
              valueFrom:
                secretKeyRef: {name: snugllm, key: hf-token, optional: true}
          ports:
            - {name: http, containerPort: 8000}
          resources:
            requests: {cpu: "2", memory: 12Gi}
            limits: {nvidia.com/gpu: "1"}
          # The port opens only once the engine has generated. The first start downloads the model.
          startupProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 5
            failureThreshold: 360
          readinessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 10
            timeoutSeconds: 5
          lifecycle:
            preStop:
              exec:
                command: [sleep, "10"] # until the Service has stopped sending new connections
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          volumeMounts:
            - {name: cache, mountPath: /cache/huggingface, subPath: huggingface}
            - {name: cache, mountPath: /cache/kernels, subPath: kernels}
            - {name: tmp, mountPath: /tmp}
            - {name: shm, mountPath: /dev/shm}
      volumes:
        - name: cache
          persistentVolumeClaim: {claimName: snugllm-cache}
        - name: tmp
          emptyDir: {}
        - name: shm
          emptyDir: {medium: Memory, sizeLimit: 1Gi}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: snugllm-cache
spec:
  accessModes: [ReadWriteOnce]
  resources:
    requests: {storage: 100Gi}
---
apiVersion: v1
kind: Service
metadata:
  name: snugllm
spec:
  selector: {app: snugllm}
  ports:
    - {name: http, port: 8000, targetPort: http}
